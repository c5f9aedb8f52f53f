import functools

import pytest
import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import capture, pools
from tests.machine import DEVICE
from tests.oracles import shard_positions

TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2, "pad_token_id": 0}
CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
}


@functools.cache
def load(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    if name == "smollm2":
        return AutoModelForCausalLM.from_pretrained(capture.MODEL, dtype=torch.float32)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **TINY, **CONFIGS[name])).to(DEVICE)


def using(name, attention):
    model = load(name).eval()
    model.set_attn_implementation(attention)
    model.zero_grad()
    return model


def make_batch(name, kind):
    """23 tokens a row, which no ring divides."""
    torch.manual_seed(1)
    ids = capture.prose_ids(46).view(2, 23) if name == "smollm2" else torch.randint(1, 64, (2, 23), device=DEVICE)
    index = torch.arange(23, device=DEVICE)
    if kind == "packed":
        positions = torch.stack([index % 9, (index - 14).where(index >= 14, index)])
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    real = torch.stack([index >= 13, index < 17])
    labels = ids.masked_fill(~(real & real.roll(1, 1)), -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def close(ours, stock):
    return (ours - stock).norm() <= 1e-4 * stock.norm()


def _against_stock(rank, size, name, layout, kind):
    group, batch = pools.GROUPS[size], make_batch(name, kind)
    xk.register_transformers(group=group, layout=layout)
    model = using(name, "xkern")
    ours = model(**xk.shard_batch(**batch, group=group, layout=layout), use_cache=False)
    ours.loss.backward()
    loss, gradients = ours.loss.detach(), [x.grad for x in model.parameters()]
    for partial_sum in (loss, *gradients):
        dist.all_reduce(partial_sum, group=group)
    stock = using(name, "eager")(**batch, use_cache=False)
    rows = torch.tensor(shard_positions(layout, size, 24 if size > 1 else 23)[rank], device=DEVICE)
    real = torch.nn.functional.pad(batch.get("attention_mask", batch["input_ids"] * 0 + 1), (0, 1))[:, rows].bool()
    assert close(ours.logits[real], stock.logits[:, rows.clamp(max=22)][real]) and close(loss, stock.loss)
    if rank == 0:
        stock.loss.backward()
        return [
            key for (key, x), grad in zip(model.named_parameters(), gradients, strict=True) if not close(grad, x.grad)
        ]


@pytest.mark.parametrize("kind", ["padded", "packed"])
@pytest.mark.parametrize(("size", "layout"), [(2, "zigzag"), (3, "contiguous")])
@pytest.mark.parametrize(
    "name", ["mistral", "gemma2", pytest.param("smollm2", marks=[pytest.mark.cpu, pytest.mark.slow])]
)
def test_logits_loss_and_gradients_are_the_stock_models(torch_ranks, name, size, layout, kind):
    assert torch_ranks.run(size, _against_stock, name, layout, kind)[0] == []


@pytest.mark.parametrize("name", CONFIGS)
def test_generate_with_a_cache(name):
    xk.register_transformers()
    batch = make_batch(name, "padded")
    prompt = {key: batch[key][:, 6:17] for key in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    ours, stock = (using(name, attention).generate(**prompt, **options) for attention in ("xkern", "eager"))
    assert close(torch.stack(ours.logits), torch.stack(stock.logits))


def test_what_it_cannot_honour_raises():
    from transformers import StaticCache
    from transformers.masking_utils import create_causal_mask

    xk.register_transformers()
    model, ids = using("llama", "xkern"), torch.ones(1, 4, dtype=torch.long, device=DEVICE)
    for keywords, text in [
        ({"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool, device=DEVICE)}, "its own attention mask"),
        ({"past_key_values": StaticCache(model.config, max_cache_len=8)}, "dynamic cache"),
        ({"position_bias": ids}, "position_bias"),
        ({"output_attentions": True}, "output_attentions"),
    ]:
        with pytest.raises(NotImplementedError, match=text):
            model(ids, **keywords)
    with pytest.raises(NotImplementedError, match="asks for the mask or_masks"):
        create_causal_mask(model.config, ids[..., None].float(), None, None, or_mask_function=lambda *x: x[3] < 2)
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(ids)
    with pytest.raises(ValueError, match="treats specially"):
        xk.register_transformers("my_flash")


def _without_positions(_rank, size):
    xk.register_transformers(group=pools.GROUPS[size])
    with pytest.warns(UserWarning, match="count from 0 on every rank") as caught:
        using("llama", "xkern")(torch.ones(1, 4, dtype=torch.long, device=DEVICE))
    return len(caught)


def test_forgotten_position_ids_warn(torch_ranks):
    assert all(torch_ranks.run(2, _without_positions))
