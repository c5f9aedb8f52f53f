"""`SequenceParallel.enable` for transformers: the model takes the whole batch, and its layers see this rank's tokens.

Importing this needs transformers.
"""

import dataclasses
import functools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface

from torch_api.hooks.shards import Split
from torch_api.hooks.transformers.enabled import decoder, generation, masks, tokens
from torch_api.hooks.transformers.enabled.head import Head
from torch_api.hooks.wrappers import wrap
from xkern.attention.spec import Sparse

AttentionInterface.register(decoder.ATTENTION, tokens.attend)
AttentionMaskInterface.register(decoder.ATTENTION, masks.describe)


def enable(model: Any, split: Split, layout: str, sparse: Sparse | None) -> None:
    """The layers' tokens follow `layout`, and the logits follow `split`. The latest call's settings hold."""
    stack = decoder.find(model)
    if not hasattr(stack, "xkern_decoder"):
        stack.xkern_decoder = decoder.Decoder(stack)
    stack.xkern_decoder.split, stack.xkern_decoder.sparse = dataclasses.replace(split, layout=layout), sparse
    stack.xkern_decoder.plans.clear()
    if model is stack:
        return
    if not hasattr(model, "xkern_head"):
        model.xkern_head = Head(model, stack.xkern_decoder)
        if model.can_generate():
            wrap(model, "generate", functools.partial(generation.generate, model.xkern_head))
    model.xkern_head.split = split
