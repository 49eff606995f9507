"""Gradients through autograd, and what it keeps for them."""
