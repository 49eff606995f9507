"""Flax NNX's norms on anynorm's kernels, with the same arguments and state.

Each is a subclass of Flax's own. A call takes one keyword more, `activation`, which is fused as in
the norm functions. `use_fast_variance` is ignored: the variance is always both fast and accurate.
"""

from .._jax.modules import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]

# Pickles name a class by its module. Naming the public one keeps them valid if a private file
# moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
