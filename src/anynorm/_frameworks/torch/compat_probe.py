"""The private names of PyTorch that probes and premises use. Each only buys speed."""

from torch import nn

# The dictionaries in which a module keeps its tensors.
REGISTRIES = tuple(name for name in ("_parameters", "_buffers") if name in vars(nn.Module()))
