"""How a call reaches the binding, directly or as a torch op."""
