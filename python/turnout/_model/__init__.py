"""Builds a transformers model whose experts run on Turnout."""
