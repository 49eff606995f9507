"""The private names of PyTorch that probes and premises use. Each only buys speed."""

from torch import nn

# The dictionaries in which a module keeps its tensors and its children.
_PRESENT = vars(nn.Module())
TENSOR_REGISTRIES = tuple(name for name in ("_parameters", "_buffers") if name in _PRESENT)
CHILD_REGISTRIES = tuple(name for name in ("_modules",) if name in _PRESENT)
