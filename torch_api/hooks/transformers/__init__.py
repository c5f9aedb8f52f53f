"""`SequenceParallel.enable` for transformers: the model takes the whole batch, and computes on this rank's tokens.

Importing this needs transformers. docs/architecture.md follows one call through these files.
"""

from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface

from torch_api.hooks.transformers import attention, generation, masks, parts
from torch_api.hooks.transformers.call import Settings
from torch_api.hooks.transformers.decoder import Decoder
from torch_api.hooks.transformers.head import Head
from torch_api.hooks.wrappers import find_model

AttentionInterface.register(attention.NAME, attention.attend)
AttentionMaskInterface.register(attention.NAME, masks.describe)


def enable(wrapped: Any, settings: Settings) -> None:
    """The latest call's settings hold."""
    model = find_model(wrapped)[1]
    stack = parts.find_decoder(model)
    parts.check_settings(stack, settings)
    if not hasattr(stack, "xkern_decoder"):
        stack.xkern_decoder = Decoder(stack)
    stack.xkern_decoder.configure(settings)
    if model is not stack and not hasattr(model, "xkern_head"):
        model.xkern_head = Head(model, stack.xkern_decoder)
        if model.can_generate():
            generation.keep_in_step(model, stack.xkern_decoder)
