"""A PyTorch program on two ranks: the collectives, the stored training state, and the model hooks."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from diffusers import WanTransformer3DModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import xkern.torch as xk
from tests.release import models
from tests.release.models import STORED


def collectives(rank, saved):
    inputs = models.collective_inputs(rank)
    for module in (models.Collectives(), torch.export.load(STORED / "collectives.pt2").module()):
        assert_close(module(*inputs), saved["collectives"])
    assert_close(xk.all_reduce(inputs[1], op="mean", async_op=True).wait(), saved["collectives"][1])
    os.environ["XKERN_CHECK"] = "1"
    with pytest.raises(ValueError, match="format"):
        xk.all_reduce(inputs[1], "e4m3" if rank else "int8", op="mean")
    del os.environ["XKERN_CHECK"]


def error_feedback(rank, saved, kind):
    feedback, step = models.with_feedback(kind)
    without = step()
    states = {f"{kind}{rank}": feedback.state_dict()}
    dcp.load(states, checkpoint_id=STORED / "checkpoint")
    for state in (saved[kind], *states.values()):
        feedback.load_state_dict(state)
        assert_close(feedback.state_dict()["residuals"], saved[kind]["residuals"], rtol=0, atol=0)
    feedback.load_state_dict(saved[kind] | {"residuals": {k: x + 1e4 for k, x in saved[kind]["residuals"].items()}})
    assert_close(step() - without, torch.full_like(without, 1e4), rtol=0.2, atol=0)


def language_model():
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=50, hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    xk.register_transformers(layout="zigzag")
    model, ids = AutoModelForCausalLM.from_config(config, attn_implementation="xkern"), torch.randint(50, (2, 13))
    assert isinstance(model, LlamaForCausalLM)
    batch = xk.shard_batch(ids, labels=ids, layout="zigzag")
    assert set(batch) == {"input_ids", "position_ids", "labels", "shift_labels", "num_items_in_batch"}
    loss = model(**{name: x.to("cpu") for name, x in batch.items()}, use_cache=False).loss.detach()
    dist.all_reduce(loss)
    model.set_attn_implementation("eager")
    assert_close(loss, model(ids, labels=ids).loss)


def diffusion_model():
    torch.manual_seed(0)
    model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, ffn_dim=16, num_layers=1, text_dim=8)
    inputs = torch.randn(1, 16, 3, 6, 10), torch.tensor([500]), torch.randn(1, 7, 8)
    stock = model(*inputs).sample
    xk.enable_diffusers(model)
    assert_close(model(*inputs).sample, stock)


def main(rank):
    saved = torch.load(STORED / f"rank{rank}.pt")
    collectives(rank, saved)
    error_feedback(rank, saved, "ddp")
    error_feedback(rank, saved, "fsdp")
    language_model()
    diffusion_model()


models.on_two_ranks(main)
