"""Experts in system memory, for a model whose other layers are on a GPU."""
