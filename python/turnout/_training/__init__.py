"""The backward pass through frozen weights, and LoRA on experts."""
