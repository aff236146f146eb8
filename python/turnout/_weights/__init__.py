"""Weights in their portable form, and in the back ends' private layouts."""
