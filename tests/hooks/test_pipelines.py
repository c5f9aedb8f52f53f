"""Whole diffusers pipelines, their caches and options, and plans of the user's own."""

import copy
from unittest import mock

import pytest
import torch

import xkern.torch as xk
from tests import pools, tiny_diffusers
from tests.machine import DEVICE
from tests.sweep_models import errors
from torch_api.hooks import shards

WAN, HUNYUAN, COG = "WanTransformer3DModel", "HunyuanVideoTransformer3DModel", "CogVideoXTransformer3DModel"


def build(name):
    """A pipeline without encoders, and a function that denoises 35 tokens a frame with it."""
    import diffusers

    model, inputs = tiny_diffusers.build(name, extra=name == COG)
    parts = {"transformer": model, "vae": None, "text_encoder": None, "tokenizer": None}
    text = inputs["encoder_hidden_states"]
    given = {"prompt_embeds": text[:1], "height": 80, "width": 112, "num_frames": 5, "num_inference_steps": 8}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    if name == WAN:
        second = copy.deepcopy(model)
        second.proj_out.reset_parameters()
        pipeline = diffusers.WanPipeline(scheduler=scheduler, transformer_2=second, boundary_ratio=0.8, **parts)
    elif name == HUNYUAN:
        pipeline = diffusers.HunyuanVideoPipeline(scheduler=scheduler, text_encoder_2=None, tokenizer_2=None, **parts)
        given |= {"pooled_prompt_embeds": inputs["pooled_projections"][:1]}
        given |= {"prompt_attention_mask": inputs["encoder_attention_mask"][1:]}
    else:
        pipeline = diffusers.CogVideoXPipeline(scheduler=diffusers.CogVideoXDDIMScheduler(), **parts)
    given |= {} if name == HUNYUAN else {"negative_prompt_embeds": text[1:]}
    pipeline.set_progress_bar_config(disable=True)

    def denoise(**changes):
        seeded = {"generator": torch.Generator().manual_seed(0)}
        return pipeline(output_type="latent", **given | seeded | changes).frames

    return pipeline, denoise


def enable(model, size, **options):
    return xk.SequenceParallel(pools.GROUPS[size]).enable(model, **options)


def calls_of(*modules):
    """The number of tokens in each call that is no trial, whose last token is NaN."""
    found = []
    for module in modules:
        module.register_forward_pre_hook(lambda _, x: None if x[0].isnan().any() else found.append(x[0].shape[1]))
    return found


def _latents(rank, size, name):
    pipeline, denoise = build(name)
    stock = denoise()
    models = [x for x in enable(pipeline, size).components.values() if isinstance(x, torch.nn.Module)]
    counts = calls_of(*(x.proj_out for x in models))
    assert errors([denoise()], [stock])[0] < 1e-4 and len(models) == 1 + (name == WAN)
    assert set(counts) == {(70 + size - 1 - rank) // size}
    torch.manual_seed(rank)
    with pytest.raises(ValueError, match=r"different hidden_states.*generator=torch.Generator\(\).manual_seed"):
        denoise(generator=None)


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", [WAN, HUNYUAN, COG])
def test_every_transformer_is_split_and_the_latents_are_the_stock_ones(torch_ranks, name, size):
    torch_ranks.run(size, _latents, name)


def _cached(_rank, size, name, config, threshold):
    import diffusers

    def run(prepare):
        pipeline, denoise = build(name)
        model = prepare(pipeline).transformer
        model.enable_cache(getattr(diffusers, config)(threshold=threshold))
        last = (model.blocks[-1].ffn if name == WAN else model.transformer_blocks[-1].ff).net[0]
        counts = calls_of(last)
        return denoise(num_inference_steps=20), len(counts)

    (stock, computed), (ours, count) = run(lambda x: x), run(lambda x: enable(x, size))
    assert errors([ours], [stock])[0] < 1e-4 and count == computed
    return computed


@pytest.mark.parametrize(
    ("name", "config", "threshold", "calls"),
    [(WAN, "FirstBlockCacheConfig", 0.2, 8), (WAN, "SeaCacheConfig", 1.0, 8), (COG, "FirstBlockCacheConfig", 0.2, 20)],
)
def test_a_cache_decides_as_the_stock_one(torch_ranks, name, config, threshold, calls):
    assert all(calls // 4 < x < calls for x in torch_ranks.run(3, _cached, name, config, threshold))


def _composed(_rank, size):
    import peft

    pipeline, denoise = build(COG)
    model, before = xk.enable_kernels(pipeline).transformer, denoise()
    stock = copy.deepcopy(model)
    enable(pipeline, size)
    for x in (stock, model):
        torch.manual_seed(0)
        x.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    model.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level")
    ours, pipeline.transformer = denoise(), stock
    assert errors([ours], [denoise()])[0] < 1e-4 < errors([ours], [before])[0]


def test_with_enable_kernels_lora_and_offloading(torch_ranks):
    torch_ranks.run(2, _composed)


def _added_first(_rank, size, name):
    import diffusers
    import peft

    def run(prepare):
        pipeline, denoise = build(name)
        model = pipeline.transformer
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
        model.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level")
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
        prepare(pipeline)
        return denoise(num_inference_steps=20)

    assert errors([run(lambda x: enable(x, size))], [run(lambda x: x)])[0] < 1e-4


@pytest.mark.parametrize("name", [WAN, COG])
def test_lora_offloading_and_a_cache_may_come_before_enable(torch_ranks, name):
    torch_ranks.run(2, _added_first, name)


def _modules_replaced(_rank, size, name, compiles):
    import peft
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def add_lora(model):
        torch.manual_seed(0)
        layers = [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)]
        model.add_adapter(peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False))

    def wrap_blocks(model):
        blocks = model.blocks if name == WAN else model.transformer_blocks
        blocks[0] = checkpoint_wrapper(blocks[0])

    stock, inputs = tiny_diffusers.build(name)
    model = enable(copy.deepcopy(stock), size)
    call = torch.compile(model, backend="eager", fullgraph=True) if compiles else model
    changes = [lambda _: None, add_lora, lambda x: x.unload_lora(), wrap_blocks]
    for change in changes[: 2 if compiles else 4]:
        change(stock), change(model)
        assert errors([call(**inputs).sample], [stock(**inputs).sample])[0] < 1e-4
    counts = calls_of(enable(model, size).norm_out)
    assert errors([model(**inputs).sample], [stock(**inputs).sample])[0] < 1e-4 and max(counts) <= 18


@pytest.mark.parametrize(
    ("name", "compiles"),
    [(WAN, False), ("SD3Transformer2DModel", False), pytest.param(WAN, True, marks=pytest.mark.slow)],
)
def test_the_plan_follows_modules_that_are_replaced_later(torch_ranks, name, compiles):
    torch_ranks.run(2, _modules_replaced, name, compiles)


def _sparse(_rank, size):
    pipeline, denoise = build(WAN)
    size_of = {"height": 256, "width": 256, "num_inference_steps": 6}
    stock = denoise(**size_of)
    enable(pipeline, size, sparse={"threshold": 0.3, "block_size": 64, "dense_steps": 3})
    with mock.patch.object(shards, "parallel_attention", wraps=shards.parallel_attention) as attend:
        first, second = denoise(**size_of), denoise(**size_of)
    assert [x.kwargs["sparse"] is not None for x in attend.call_args_list] == ([False] * 12 + [True] * 12) * 2
    assert torch.equal(first, second) and errors([first], [stock])[0] > 1e-3
    enable(pipeline, size, sparse={"threshold": 1.0, "block_size": 64})
    assert errors([denoise(**size_of)], [stock])[0] < 1e-4
    xk.SequenceParallel(pools.GROUPS[size], wire="int8").enable(pipeline)
    assert 1e-5 < errors([denoise(**size_of)], [stock])[0] < 0.02


def test_sparse_steps_follow_the_dense_ones_and_the_wire_is_used(torch_ranks):
    torch_ranks.run(2, _sparse)


class Mixer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _own_plan(_rank, size):
    from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput

    tokens, gather = ContextParallelInput(1, 3), {"proj_out": ContextParallelOutput(1, 3)}
    rotary = {"": {"image_rotary_emb": ContextParallelInput(0, 2)}}
    both = {"transformer_blocks.1": {"hidden_states": tokens, "encoder_hidden_states": tokens}}
    model, inputs = tiny_diffusers.build(COG)
    stock = model(**inputs).sample
    torch.testing.assert_close(enable(model, size, plan=both | gather)(**inputs).sample, stock, atol=1e-4, rtol=1e-4)
    for plan, why in [
        (both, "fails on a shard"),
        (gather, "before it has split any"),
        ({"transformer_blocks.0": {"hidden_states": tokens}} | gather, "split the text too"),
    ]:
        with pytest.raises(NotImplementedError, match=why):
            enable(model, size, plan=plan)(**inputs)
    for plan in ({"blocks.0": {}}, {"transformer_blocks.0": {"hidden": tokens}}):
        with pytest.raises(ValueError, match="plan"):
            enable(model, size, plan=plan | rotary)
    torch.testing.assert_close(enable(model, size)(**inputs).sample, stock, atol=1e-4, rtol=1e-4)
    for function, why in [
        (lambda x: x + 0 * x.mean(1, keepdim=True), "mixes its tokens"),
        (lambda x: x + torch.arange(x.shape[1], device=x.device)[:, None].sin(), "its index"),
        (lambda x: x * x.shape[1], "its index"),
        (lambda x: x * torch.linspace(0, 1, x.shape[1], device=x.device)[:, None], "its index"),
        (lambda x: torch.cat([x[:, :30], 2 * x[:, 30:]], 1), "its index"),
    ]:
        model.transformer_blocks[0].ff = Mixer(function)  # as a new diffusers might outdate the table
        with pytest.raises(NotImplementedError, match=why):
            enable(model, size)(**inputs)


def test_a_plan_gives_the_stock_result_or_is_refused(torch_ranks):
    torch_ranks.run(2, _own_plan)
