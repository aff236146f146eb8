"""What `turnout quantize` and `turnout verify` do."""
