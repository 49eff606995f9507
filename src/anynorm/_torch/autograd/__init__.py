"""The autograd node of an eager call, and its backward pass."""
