"""A tiny random instance, with inputs, of each diffusers transformer that has a plan.

Each has 35 image tokens, which no group of 2 to 4 divides. `extra` adds what its pipelines pass at times.
"""

import torch
from torch import rand, randn

from tests.machine import DEVICE

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_VIDEO = _HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}


def _text_mask(text):
    return torch.arange(text) < torch.tensor([[text], [(text + 1) // 2]])


def _video(text, frames=1):
    inputs = {"hidden_states": randn(2, 4, frames, 10, 14), "encoder_hidden_states": randn(2, text, 8)}
    return inputs | {"timestep": torch.randint(0, 999, (2,))}


def _tokens(text):
    return {"hidden_states": randn(2, 35, 4), "encoder_hidden_states": randn(2, text, 8), "timestep": rand(2)}


def _wan(text, extra):
    return _VIDEO, _video(text) | ({"timestep": torch.randint(0, 999, (2, 35))} if extra else {})


def _helios(text, extra):
    history = {"latents_history_short": randn(2, 4, 1, 10, 14), "indices_latents_history_short": torch.zeros(2, 1)}
    return _VIDEO | {"rope_dim": (4, 6, 6)}, _video(text) | (history if extra else {})


def _pan(text, _extra):
    sizes = {"in_channels": 4, "out_channels": 4, "num_refiner_layers": 1, "text_embed_dim": 8}
    return _HEADS | sizes | {"rope_axes_dim": (4, 6, 6)}, _video(text)


def _flux(text, extra):
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)}
    inputs = _tokens(text) | {"pooled_projections": randn(2, 8), "img_ids": rand(35, 3) * 9, "txt_ids": rand(text, 3)}
    if extra:
        inputs |= {f"controlnet_{kind}_samples": [randn(2, 35, 32)] for kind in ("block", "single_block")}
    return _HEADS | sizes | {"num_single_layers": 2}, inputs


def _flux2(text, extra):
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "num_single_layers": 2, "axes_dims_rope": (4, 4, 4, 4)}
    rows = () if extra else (2,)
    ids = {"img_ids": (rand(35, 4) * 9).expand(*rows, -1, -1), "txt_ids": rand(text, 4).expand(*rows, -1, -1)}
    return _HEADS | sizes, _tokens(text) | ids | {"guidance": rand(2)}


def _qwen(text, extra):
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}
    shapes = [(1, 5, 4), (1, 5, 3)] if extra else [(1, 5, 7)]
    inputs = _tokens(text) | {"encoder_hidden_states_mask": _text_mask(text), "img_shapes": [shapes] * 2}
    if extra:
        inputs["controlnet_block_samples"] = [randn(2, 35, 32)]
    return _HEADS | sizes | {"zero_cond_t": extra}, inputs


def _ltx(text, extra):
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}
    inputs = _tokens(text) | {"encoder_attention_mask": _text_mask(text), "num_frames": 1, "height": 5, "width": 7}
    return _HEADS | sizes, inputs | {"timestep": rand(2, 35 if extra else 1) * 999}


def _ltx2(text, extra):
    sizes, inputs = _ltx(text, extra)
    sizes |= {"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2}
    sizes |= {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}
    inputs |= {"audio_hidden_states": randn(2, 9, 4), "audio_encoder_hidden_states": randn(2, text, 8)}
    inputs |= {"audio_encoder_attention_mask": _text_mask(text), "audio_num_frames": 9, "audio_timestep": rand(2)}
    if extra:
        inputs["video_self_attention_mask"] = (rand(2, 1, 35) < 0.7).float()
    return sizes | {"rope_type": "split" if extra else "interleaved"}, inputs


def _minimax_image(text, _extra):
    sizes = {"hidden_size": 24, "num_refiner_layers": 1, "ffn_dim": 16, "in_channels": 1, "text_dim": 8, "freq_dim": 8}
    sizes |= {"time_embed_hidden_dim": 8, "time_embed_dim": 8, "rope_freq_dim": 2}
    order = torch.randperm(35 + text)
    inputs = {"timestep_indices": order % 2, "token_tags": order % 3, "position_ids": rand(35 + text, 3) * 9}
    inputs |= {"image_indices": order[:35], "text_indices": order[35:], "pdd_step_index": 1}
    return _HEADS | sizes, _tokens(text) | inputs


def _minimax(text, extra):
    sizes, inputs = _minimax_image(text, extra)
    image, _ = inputs.pop("image_indices"), inputs.pop("pdd_step_index")
    inputs |= {"video_indices": image[:30], "audio_indices": image[30:]}
    inputs |= {"hidden_states": randn(2, 30, 4), "audio_hidden_states": randn(2, 5, 3)}
    return sizes | {"audio_in_channels": 3}, inputs


def _vace(text, extra):
    inputs = _video(text) | {"control_hidden_states": randn(2, 3, 1, 10, 14)}
    sizes = _VIDEO | {"vace_layers": [0, 1], "vace_in_channels": 3}
    return sizes, inputs | ({"control_hidden_states_scale": rand(2)} if extra else {})


def _animate(text, _extra):
    sizes = _VIDEO | {"in_channels": 12, "latent_channels": 4, "image_dim": 4, "inject_face_latents_blocks": 1}
    sizes |= {"motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_encoder_size": 8, "motion_style_dim": 8}
    sizes |= {"motion_dim": 4, "motion_encoder_dim": 8, "face_encoder_hidden_dim": 8, "face_encoder_num_heads": 2}
    inputs = _video(text) | {"hidden_states": randn(2, 12, 5, 2, 14), "pose_hidden_states": randn(2, 4, 4, 2, 14)}
    return sizes, inputs | {"face_pixel_values": randn(2, 3, 13, 8, 8), "encoder_hidden_states_image": randn(2, 3, 4)}


_HUNYUAN = _HEADS | {"in_channels": 4, "out_channels": 4, "num_refiner_layers": 1, "text_embed_dim": 8}
_HUNYUAN |= {"rope_axes_dim": (4, 6, 6), "patch_size": 2}


def _hunyuan(text, extra):
    sizes = _HUNYUAN | {"num_single_layers": 2, "pooled_projection_dim": 8, "guidance_embeds": not extra}
    inputs = _video(text) | {"hidden_states": randn(2, 4, 5, 2, 14), "encoder_attention_mask": _text_mask(text)}
    inputs |= {"pooled_projections": randn(2, 8), "guidance": None if extra else rand(2)}
    return sizes | {"image_condition_type": "token_replace" if extra else None}, inputs


def _hunyuan15(text, extra):
    inputs = _video(text) | {"encoder_attention_mask": _text_mask(text), "image_embeds": randn(2, 3, 8) * extra}
    inputs |= {"timestep": rand(2) * 999}
    inputs |= {"encoder_hidden_states_2": randn(2, 4, 8), "encoder_attention_mask_2": _text_mask(4)}
    return _HUNYUAN | {"text_embed_2_dim": 8, "image_embed_dim": 8}, inputs


def _cog(text, extra):
    sizes = _HEADS | {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": 8, "sample_frames": 1}
    sizes |= {"sample_height": 10, "sample_width": 14, "max_text_seq_length": text}
    inputs, angles = _video(text) | {"hidden_states": randn(2, 1, 4, 10, 14)}, rand(35, 16) * 6
    rotary = {"image_rotary_emb": (angles.cos(), angles.sin())} if extra else {}
    return sizes | {"use_rotary_positional_embeddings": extra}, inputs | rotary


def _sd3(text, extra):
    sizes = _HEADS | {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 8, "caption_projection_dim": 32}
    sizes |= {"pooled_projection_dim": 8, "pos_embed_max_size": 8, "sample_size": 16, "num_layers": 3}
    inputs = _video(text) | {"hidden_states": randn(2, 4, 10, 14), "pooled_projections": randn(2, 8)}
    if extra:
        inputs |= {"block_controlnet_hidden_states": [randn(2, 35, 32)], "skip_layers": [0]}
    return sizes | {"dual_attention_layers": (1,) if extra else ()}, inputs


MODELS = {
    "CogVideoXTransformer3DModel": _cog,
    "HunyuanVideo15Transformer3DModel": _hunyuan15,
    "HunyuanVideoTransformer3DModel": _hunyuan,
    "SD3Transformer2DModel": _sd3,
    "WanAnimateTransformer3DModel": _animate,
    "WanVACETransformer3DModel": _vace,
    "ChronoEditTransformer3DModel": lambda text, _: (_VIDEO, _video(text)),
    "Flux2Transformer2DModel": _flux2,
    "FluxTransformer2DModel": _flux,
    "HeliosTransformer3DModel": _helios,
    "LTX2VideoTransformer3DModel": _ltx2,
    "LTXVideoTransformer3DModel": _ltx,
    "MiniMaxH3ImageTransformer2DModel": _minimax_image,
    "MiniMaxH3Transformer3DModel": _minimax,
    "PAN2Transformer3DModel": _pan,
    "QwenImageTransformer2DModel": _qwen,
    "WanTransformer3DModel": _wan,
}


def build(name, text=7, extra=False):
    """The same model and inputs at each call."""
    import diffusers

    torch.manual_seed(0)
    sizes, inputs = MODELS[name](text, extra)
    model = getattr(diffusers, name)(**sizes)
    with torch.no_grad():
        for x in model.parameters():
            x += 0.1 * torch.randn_like(x)
    return model.to(DEVICE), torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), inputs)
