"""What a converted module asks under Dynamo. Importing this loads Dynamo."""

import torch

from ...._backends import missing_backend
from ... import compat


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    """An exported graph has none, since it must run without anynorm."""
    return not torch.compiler.is_exporting() and missing_backend(device, None) is None


@torch.compiler.assume_constant_result
def captures_scalars() -> bool:
    return compat.captures_scalars()
