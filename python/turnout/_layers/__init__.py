"""The public layers and functions."""
