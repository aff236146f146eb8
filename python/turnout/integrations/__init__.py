"""Turnout inside other frameworks."""
