"""The frameworks beside NumPy. Each is imported when one of its arrays first arrives."""

from types import ModuleType

from ._arrays import LIBRARIES, Library


def _import_pytorch() -> ModuleType:
    # Tools that freeze an application find only the modules that an import statement names.
    from ._torch import framework

    return framework


def _import_jax() -> ModuleType:
    from ._jax import framework

    return framework


# PyTorch is asked first, since a proxy of `torch.fx` claims to have every attribute.
LIBRARIES["torch"] = Library(
    _import_pytorch, array_class="Tensor", size_class="SymInt", hook="__torch_function__"
)
LIBRARIES["jax"] = Library(_import_jax, array_class="Array", hook="aval", is_staging=True)
