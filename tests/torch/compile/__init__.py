"""`torch.compile`, with our back end and with others."""
