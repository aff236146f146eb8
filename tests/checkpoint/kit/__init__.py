"""Tiny models and checkpoints for the tests."""
