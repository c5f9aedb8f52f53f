"""Tiny models and batches, and the comparison with the stock model."""

import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools, tiny_models
from tests.machine import DEVICE
from tests.sweep_models import errors, loss_and_gradients

BALANCED, MIXES = {"output_router_logits": True}, "something other than attention mixes its tokens"
CHUNKED = {"attention_chunk_size": 5, "floor_scale": 4, "no_rope_layers": [1, 0, 1, 0]}
CHUNKED |= {"layer_types": ["chunked_attention", "full_attention"] * 2}


def tokens(seed=1, length=23):
    return torch.randint(4, 90, (2, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def build(kind="llama", attention="sdpa", **options):
    return tiny_models.build(kind, attention, **options).to(DEVICE)


def enable(model, size, **options):
    return xk.SequenceParallel(pools.GROUPS[size]).enable(model, **options)


def checkpointed(model, reentrant=False, **options):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant}, **options)
    return model


def assert_stock(model, batch, size, run=None, stock=None, options=None, **settings):
    """Enables `model`. `run` makes what to call out of it."""
    group, stock = pools.GROUPS[size], stock or loss_and_gradients(model, batch)
    xk.SequenceParallel(group, **settings).enable(model, **options or {})
    loss, gradients = loss_and_gradients(run(model) if run else model, batch)
    dist.all_reduce(gradients, group=group)
    found = errors((loss, gradients / size), stock)
    assert found[0] < 1e-5 and found[1] < 1e-4, found
    return True


def padded(ids):
    """One row on each side. A padded position predicts nothing."""
    index = torch.arange(ids.shape[1], device=DEVICE)
    real = torch.stack([index >= 4, index < ids.shape[1] - 6])
    labels = torch.where(real & real.roll(1, 1), ids, -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def packed(ids):
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in (9, 1, ids.shape[1] - 10)])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids, "use_cache": False}


def qwen_with_an_image():
    vision = {"depth": 2, "hidden_size": 32, "out_hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {
        "patch_size": 2,
        "temporal_patch_size": 1,
        "deepstack_visual_indexes": [0, 1],
        "num_position_embeddings": 16,
    }
    text = tiny_models.config_for("qwen3_vl_text").to_dict()
    text["rope_parameters"] |= {"mrope_section": [2, 3, 3]}
    special = {"image_token_id": 93, "video_token_id": 94, "vision_start_token_id": 92}
    model = build("qwen3_vl", head="AutoModelForImageTextToText", vision_config=vision, text_config=text, **special)
    ids = tokens()
    ids[:, 5], ids[:, 6:12] = 92, 93
    images = {
        "pixel_values": torch.randn(48, 12).to(DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 6]] * 2).to(DEVICE),
    }
    return model, padded(ids) | images | {"mm_token_type_ids": (ids == 93).int()}


def gemma_with_an_image():
    """An image's 9 tokens see each other, and are more than the sliding window's 7."""
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    vision |= {"image_size": 6, "patch_size": 2}
    model = build("gemma3", vision_config=vision, mm_tokens_per_image=9, image_token_index=93)
    ids = tokens()
    ids[:, 6:15] = 93
    return model, padded(ids) | {
        "pixel_values": torch.randn(2, 3, 6, 6).to(DEVICE),
        "token_type_ids": (ids == 93).int(),
    }
