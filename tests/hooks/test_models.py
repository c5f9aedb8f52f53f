"""Through `register_transformers`, a model is right or refused. `make test-models` runs all of them."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools, tiny_models
from tests.machine import DEVICE
from tests.sweep_models import judge

DYNAMIC = {
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
    "max_position_embeddings": 18,
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
LONG = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 18, "max_position_embeddings": 64}
BALANCED, MIXES = {"output_router_logits": True}, "something other than attention mixes its tokens"
# For a refusal, a part of the reason.
MODELS = [
    ("llama", DYNAMIC, None),
    ("phi3", LONG, None),
    ("gpt2", {}, None),
    ("gemma3", {}, None),
    ("gpt_oss", {}, None),
    ("deepseek_v3", {"v_head_dim": 8}, None),
    ("mixtral", {}, None),
    ("mixtral", BALANCED, "aux_loss"),
    ("qwen3_moe", BALANCED, "aux_loss"),
    ("qwen3_5_text", {}, MIXES),
    ("qwen3_next", {}, MIXES),
    ("lfm2", {}, MIXES),
    ("falcon_h1", {}, MIXES),
    ("mamba", {}, "no layer that uses transformers' attention interface"),
    ("bart", {}, "index in the shard"),
    ("roberta", {}, "do not simply count from 0"),
    ("bloom", {}, "its own attention"),
    ("mpt", {}, "its own attention"),
    ("xglm", {}, "its own attention"),
    ("gpt_neo", {}, "attention classes of its own"),
]


@pytest.mark.parametrize(("kind", "changes", "why"), MODELS, ids=[f"{x[0]}-{len(x[1])}" for x in MODELS])
def test_right_or_refused(torch_ranks, kind, changes, why):
    for verdict, reason in torch_ranks.run(2, judge, "register_transformers", kind, changes):
        assert verdict == ("refused" if why else "right") and (why or "") in reason, reason


def tokens(seed=1, length=23):
    return torch.randint(4, 90, (2, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def start(size, kind="llama", layout="zigzag", attention="xkern", **options):
    """A model, and `shard_batch` for it."""
    xk.register_transformers(group=pools.GROUPS[size], layout=layout)
    shard = functools.partial(xk.shard_batch, group=pools.GROUPS[size], layout=layout)
    return tiny_models.build(kind, attention, **options).to(DEVICE), shard


def _closed_convolution(layer):
    convolution = torch.nn.Conv1d(32, 32, 2, padding=1, device=DEVICE).requires_grad_(False)
    convolution.weight.zero_()
    layer.mlp.register_forward_hook(lambda _module, _args, x: x + convolution(x.mT).mT[:, :-1])


def _late_temperature(layer):
    def scale(_module, _args, x):
        return x * (1 + torch.floor(torch.arange(x.shape[1], device=x.device).float() / 8192))[:, None]

    layer.self_attn.q_proj.register_forward_hook(scale)


def _scale_by_length(layer):
    def scale(_module, args, kwargs):
        factor = (kwargs["position_ids"].max() / 20).clamp(min=1)
        return args, kwargs | {"position_embeddings": tuple(factor * x for x in kwargs["position_embeddings"])}

    layer.self_attn.register_forward_pre_hook(scale, with_kwargs=True)


def _batch_norm(layer):
    layer.norm = torch.nn.BatchNorm1d(32, device=DEVICE)
    layer.mlp.register_forward_hook(lambda _module, _args, x: layer.norm(x.mT).mT)


def steer(index):
    def hook(_module, _args, x):
        x[:, index] += torch.linspace(-1, 1, 32, device=x.device)

    return hook


def _steered_first_token(layer):
    layer.mlp.register_forward_hook(lambda _module, _args, x: x.index_fill(1, x.new_zeros(1, dtype=torch.long), 1))


def _steered_last_token(layer):
    layer.mlp.register_forward_hook(steer(-1))


def _steered_far_tokens(layer):
    layer.mlp.register_forward_hook(steer(slice(100, 200)))


def _not_causal(layer):
    layer.self_attn.is_causal = False


NEW_LAYERS = {
    _steered_first_token: "index in the shard",
    _steered_last_token: "index in the shard",
    _steered_far_tokens: "index in the shard",
    _not_causal: "its mask is causal",
    _closed_convolution: MIXES,
    _batch_norm: MIXES,
    _late_temperature: "positions of its own",
    _scale_by_length: "last position in the shard",
}


def _with_a_new_layer(_rank, size, change, after_a_call=False):
    model, shard = start(size)
    if after_a_call:
        model.train()(**shard(tokens()))
    change(model.model.layers[2])
    with pytest.raises(NotImplementedError, match=NEW_LAYERS[change]):
        model.train()(**shard(tokens()))
    return all(x.isfinite().all() for x in model.buffers()) and model.model.training


@pytest.mark.parametrize("change", NEW_LAYERS)
def test_a_model_that_no_list_names_is_refused(torch_ranks, change):
    assert all(torch_ranks.run(2, _with_a_new_layer, change))


def test_a_hook_that_comes_after_the_first_call_is_tried_too(torch_ranks):
    assert all(torch_ranks.run(2, _with_a_new_layer, _steered_last_token, True))


class Smoothed(torch.nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


def _changed_after_a_call(_rank, size):
    model, shard = start(size)
    model(**shard(tokens()))
    model.model.layers[1].mlp = Smoothed()
    with pytest.raises(NotImplementedError, match=MIXES):
        model(**shard(tokens()))
    return True


def test_a_module_that_comes_after_the_first_call_is_tried_too(torch_ranks):
    assert all(torch_ranks.run(2, _changed_after_a_call))


def _misuse(rank, size):
    def error(model, **batch):
        with pytest.raises((ValueError, NotImplementedError)) as caught:
            model(**batch)
        return str(caught.value)

    (model, shard), ids, group = start(size), tokens(), pools.GROUPS[size]
    model(**shard(ids))
    assert "the contiguous shard" in error(model, **xk.shard_batch(ids, group=group))
    assert "group of ranks [0, 1, 2, 3]" in error(model, **xk.shard_batch(ids, layout="zigzag"))
    assert "same group and layout" in error(model, **shard(ids, layout="striped" if rank else "zigzag"))
    assert "ranks disagree on the batch" in error(model, **shard(tokens(rank)))
    assert "without shift_labels" in error(model, **shard(ids), labels=shard(ids)["input_ids"])
    assert "count from 0 on every rank" in error(model, input_ids=ids[:, :8])
    assert "attn_implementation is 'sdpa'" in error(start(size, attention="sdpa")[0], **shard(ids))
    assert "not one for each token" in error(start(size, head="AutoModelForSequenceClassification")[0], **shard(ids))
    left_padded = (torch.arange(23, device=DEVICE) > 2).long().expand(2, -1)
    assert "count from 0;" in error(start(size, "opt")[0], **shard(ids, attention_mask=left_padded))

    model(**shard(ids, labels=ids))
    model.loss_function = lambda logits, shift_labels=None, **_: logits.sum() * (shift_labels is None)
    assert "its loss is not a sum" in error(model, **shard(ids, labels=ids))
    model, _ = start(size, "mixtral")
    model(**shard(ids, labels=ids))
    assert "aux_loss" in error(model.forward, **shard(ids, labels=ids), output_router_logits=True)  # as peft calls it

    encoder, _ = start(size, "bert", head="AutoModel")
    return encoder(**shard(ids)).pooler_output


def test_misuse_is_refused_on_every_rank(torch_ranks):
    assert torch_ranks.run(2, _misuse) == [None, None]


def _from_a_collator(rank, size):
    """As under `Trainer`, whose sampler gives each rank its own samples."""
    model, shard = start(size)
    samples = list(tokens(rank).cpu())
    loader = torch.utils.data.DataLoader(
        samples, 2, collate_fn=lambda rows: shard(torch.stack(rows)), num_workers=1, multiprocessing_context="fork"
    )
    torch.save(copy.deepcopy(next(iter(loader))), file := io.BytesIO())
    with pytest.raises(ValueError, match="ranks disagree on the batch") as caught:
        model(**{name: x[:1].to(DEVICE) for name, x in torch.load(io.BytesIO(file.getvalue())).items()})
    return str(caught.value)


def test_different_samples_from_a_loaders_worker_are_refused(torch_ranks):
    assert len(set(torch_ranks.run(2, _from_a_collator))) == 1


def _with_an_image(_rank, size):
    options = {"head": "AutoModelForImageTextToText", "image_token_id": 3, "vision_start_token_id": 2}
    (model, shard), ids = start(size, "qwen3_vl", attention={"text_config": "xkern"}, **options), tokens()[:1]
    ids[0, 1], ids[0, 2:6] = 2, 3
    image = {"pixel_values": torch.ones(16, 1536), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image = {name: x.to(DEVICE) for name, x in image.items()} | {"mm_token_type_ids": (ids == 3).int()}
    if size > 1:
        with pytest.raises(NotImplementedError, match="pixel_values is not split"):
            model(**shard(ids), **image)
        return True
    stock = start(size, "qwen3_vl", attention="eager", **options)[0](ids, **image).logits
    return torch.allclose(model(**shard(ids), **image).logits, stock, atol=1e-4)


@pytest.mark.parametrize("size", [1, 2])
def test_an_image_keeps_its_own_positions_or_is_refused(torch_ranks, size):
    assert all(torch_ranks.run(size, _with_an_image))


def _leaves_no_trace(_rank, size):
    (model, shard), ids = start(size, "mixtral"), tokens()
    model.train().gradient_checkpointing_enable()
    state = torch.get_rng_state()
    with torch.autocast(DEVICE, torch.bfloat16):
        model(**shard(ids, labels=ids), use_cache=False).loss.backward()
    return torch.equal(state, torch.get_rng_state()) and all(x.grad is not None for x in model.parameters())


def test_probing_under_autocast_leaves_no_trace(torch_ranks):
    assert all(torch_ranks.run(2, _leaves_no_trace))


def _compiled(_rank, size):
    (model, shard), ids = start(size, num_hidden_layers=1), tokens()
    batch = shard(ids, labels=ids) | {"use_cache": False}
    with pytest.raises(Exception, match="needs fullgraph=False"):
        torch.compile(model, backend="eager", fullgraph=True)(**batch)
    return torch.allclose(torch.compile(model, backend="eager")(**batch).loss, model(**batch).loss)


@pytest.mark.slow
def test_compiling_works_and_a_full_graph_is_refused(torch_ranks):
    assert all(torch_ranks.run(2, _compiled))


def _on_a_mesh(rank, _size):
    """The factor is that of the docs: the size of the ring's group."""
    ring = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
    xk.register_transformers(group=ring)
    model, stock = (tiny_models.build("llama", name).to(DEVICE) for name in ("xkern", "eager"))
    ids, whole = tokens(rank // 2), torch.cat([tokens(0), tokens(1)])
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    loss = ddp(**xk.shard_batch(ids, labels=ids, group=ring)).loss
    (loss * dist.get_world_size(ring)).backward()
    stock(whole, labels=whole).loss.backward()
    return float((model.lm_head.weight.grad - stock.lm_head.weight.grad).norm() / stock.lm_head.weight.grad.norm())


def test_the_docs_factor_on_a_mesh_of_two_rings(torch_ranks):
    assert max(torch_ranks.run(4, _on_a_mesh)) < 1e-4
