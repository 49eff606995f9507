"""Norms under `torch.compile`: their nodes and operators, and the back end."""
