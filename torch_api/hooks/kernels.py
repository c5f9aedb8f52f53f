"""xkern's kernels in a model that is not split."""

from typing import TypeVar

from torch_api.hooks.wrappers import denoisers, find_model
from xkern import docstrings

Model = TypeVar("Model")


@docstrings.enable
def enable_kernels(model: Model) -> Model:
    """After this, the model's attention runs in xkern's kernels. It returns the model, which is called as before.

    It uses no process group, so it is right under data parallelism. A model that it cannot serve raises, here or at its
    first call.
    """
    found = [find_model(x) for x in denoisers(model) or [model]]
    if found[0][0] == "transformers":
        from torch_api.hooks.transformers import kernels

        kernels.enable(found[0][1])
    else:
        from torch_api.hooks.diffusers.kernels import attention_modules, enable

        enable([module for _, inner in found for module in attention_modules(inner)])
    return model
