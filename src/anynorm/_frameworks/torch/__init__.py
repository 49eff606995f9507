"""PyTorch tensors: what kernels need of them, and what runs where kernels cannot."""
