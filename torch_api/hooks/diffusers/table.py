"""Plans in the form of diffusers' `_cp_plan`, for the transformers that it gives none or a wasteful one."""

from typing import Any, NamedTuple

from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput


class Joined(NamedTuple):
    """An argument whose last axis has the tokens of these streams, one after the other."""

    streams: tuple[str, ...]


class Prefix(NamedTuple):
    """An argument that counts the first tokens of this stream."""

    stream: str


class Patches(NamedTuple):
    """The argument of a 3-D convolution that embeds the image's patches. A rank embeds only its own."""

    size: str  # its name in the model's config


_TOKENS, _RESULT, _GATHER = ContextParallelInput(1, 3), ContextParallelInput(1, 3, True), ContextParallelOutput(1, 3)
_PATCHES = Patches("patch_size")
_JOINT = {"hidden_states": _TOKENS, "encoder_hidden_states": _TOKENS}
_WAN = {
    "rope": dict.fromkeys((0, 1), ContextParallelInput(1, 4, True)),
    "blocks.0": {"hidden_states": _TOKENS},
    "proj_out": _GATHER,
}
_HUNYUAN = {
    "rope": dict.fromkeys((0, 1), ContextParallelInput(0, 2, True)),
    "transformer_blocks.0": _JOINT,
    "proj_out": _GATHER,
}
_HUNYUAN_BLOCK = {"attention_mask": Joined(tuple(_JOINT)), "num_tokens": Prefix("hidden_states")}

PLANS: dict[str, dict[str, Any]] = {
    "CogVideoXTransformer3DModel": {
        "": {"image_rotary_emb": ContextParallelInput(0, 2)},
        "transformer_blocks.0": _JOINT,
        "proj_out": _GATHER,
    },
    "HunyuanVideoTransformer3DModel": _HUNYUAN
    | dict.fromkeys(("transformer_blocks.*", "single_transformer_blocks.*"), _HUNYUAN_BLOCK),
    "HunyuanVideo15Transformer3DModel": _HUNYUAN
    | {"transformer_blocks.*": {"attention_mask": ContextParallelInput(1, 2)}},
    "SD3Transformer2DModel": {
        "": {"block_controlnet_hidden_states": _TOKENS},
        "pos_embed": {0: _RESULT},  # a call may skip the first block
        "context_embedder": {0: _RESULT},
        "proj_out": _GATHER,
    },
    # diffusers' own plan splits after the embedding, so a rank's memory would not fall with the number of ranks.
    "WanTransformer3DModel": _WAN | {"blocks.0": {}, "patch_embedding": {"input": _PATCHES, 0: _PATCHES}},
    # The face adapter cuts its tokens into frames, so it gets them all.
    "WanAnimateTransformer3DModel": _WAN | {"face_adapter.*": {"hidden_states": _GATHER, 0: _RESULT}},
    "WanVACETransformer3DModel": _WAN | {"vace_blocks.0": {"hidden_states": _TOKENS, "control_hidden_states": _TOKENS}},
}


def plan_for(model: Any, given: Any) -> tuple[Any, bool]:
    """The plan, and whether it is the one that diffusers ships with this model's code."""
    stock = next(x for x in type(model).__mro__ if x.__module__.startswith("diffusers."))
    own = getattr(model, "_cp_plan", None)
    is_stock = own == getattr(stock, "_cp_plan", None)
    if given is not None or not is_stock:
        return own if given is None else given, False
    if not (plan := PLANS.get(stock.__name__, own)):
        raise NotImplementedError(
            f"{stock.__name__} has no _cp_plan, so xkern cannot tell where to split it; pass plan="
        )
    return plan, plan is own
