"""Makes a loaded model generate fast: fused modules, and decoding steps that a graph can hold."""
