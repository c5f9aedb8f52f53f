"""Ring attention for Hugging Face transformers."""

import functools

from torch_api._runtime.communicator import Group, identify
from torch_api.hooks.transformers import attention, guard, masks
from torch_api.hooks.transformers.rings import RINGS, Ring
from xkern import docstrings, validate
from xkern.attention.spec import LAYOUTS
from xkern.extras import require


@docstrings.model_hook
def register_transformers(name: str = "xkern", *, group: Group = None, layout: str = "contiguous") -> None:
    """After this, a model loaded with `attn_implementation=name` takes this rank's shard of a batch.

    A model that would not give the stock result raises at its first call, and says why.
    """
    transformers = require("transformers", "transformers")
    validate.one_of("layout", layout, LAYOUTS)
    if not isinstance(name, str):
        raise validate.wrong_type("name", name, "a string")
    if not name or any(part in name for part in ("flash", "flex", "sdpa", "eager", "paged", "/", "|")):
        raise validate.invalid("name", name, "unlike the names that transformers treats specially")
    identify(group)
    RINGS[name] = ring = Ring(group, layout)
    transformers.AttentionInterface.register(name, functools.partial(attention.outside_graphs(attention.attend), ring))
    transformers.AttentionMaskInterface.register(name, attention.outside_graphs(masks.describe))
    guard.install(transformers.PreTrainedModel)
