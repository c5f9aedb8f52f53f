import copy

import pytest
import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools, tables, tiny_diffusers
from tests.machine import DEVICE
from tests.sweep_models import diffusion_errors, diffusion_models, errors

WAN, FLUX, QWEN = "WanTransformer3DModel", "FluxTransformer2DModel", "QwenImageTransformer2DModel"


def test_every_model_with_a_plan_is_tested_and_listed():
    assert diffusion_models() == sorted(tiny_diffusers.MODELS)
    assert all(f"`{name}`" in tables.read("diffusers") for name in tiny_diffusers.MODELS)


@pytest.mark.parametrize("name", tiny_diffusers.MODELS)
def test_outputs_and_mean_gradients_are_the_stock_ones(torch_ranks, name):
    """With each model's extra inputs, and under checkpointing."""
    assert max(map(max, torch_ranks.run(3, diffusion_errors, name, 7, True))) < 1e-4


@pytest.mark.parametrize(("name", "text"), [(QWEN, 1), (FLUX, 3), ("LTXVideoTransformer3DModel", 2), (FLUX, 35)])
def test_a_text_shorter_than_the_group_or_as_long_as_the_image(torch_ranks, name, text):
    assert max(map(max, torch_ranks.run(4, diffusion_errors, name, text, False))) < 1e-4


def _embedded_patches(_rank, size, latents):
    (model, inputs), counts = tiny_diffusers.build(WAN), []
    inputs["hidden_states"] = inputs["hidden_states"][:, :, : latents[0], : latents[1], : latents[2]]
    stock = model(**inputs).sample
    model.patch_embedding.register_forward_hook(lambda _module, _args, out: counts.append(out[0, 0].numel()))
    xk.SequenceParallel(pools.GROUPS[size]).enable(model)
    torch.testing.assert_close(model(**inputs).sample, stock, atol=1e-4, rtol=1e-4)
    return counts[-1]


@pytest.mark.parametrize(("latents", "counts"), [((1, 5, 11), [4, 3, 3]), ((1, 2, 4), [1, 1, 1])], ids=["odd", "few"])
def test_a_rank_of_wan_embeds_only_its_own_patches(torch_ranks, latents, counts):
    """A rank without any embeds one of zeros."""
    assert torch_ranks.run(3, _embedded_patches, latents) == counts


def _two_sizes(_rank, size, name):
    (model, first), (_, second) = tiny_diffusers.build(name), tiny_diffusers.build(name, text=18)
    second["hidden_states"] = first["hidden_states"][..., :6] if name == WAN else first["hidden_states"]
    model.enable_gradient_checkpointing()

    def gradients():
        model.zero_grad()
        sum(model(**inputs).sample.square().sum() for inputs in (first, second)).backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

    stock = gradients()
    xk.SequenceParallel(pools.GROUPS[size]).enable(model)
    reentrant = torch.utils.checkpoint.CheckpointFunction
    dist.all_reduce(ours := gradients(), group=pools.GROUPS[size])
    with pytest.raises(RuntimeError):
        model(**first | {"encoder_hidden_states": first["encoder_hidden_states"][..., 1:]})
    assert torch.utils.checkpoint.CheckpointFunction is reentrant
    return errors([ours / size], [stock])[0]


@pytest.mark.parametrize("name", [WAN, FLUX])
def test_a_call_is_recomputed_after_one_with_another_number_of_tokens(torch_ranks, name):
    assert max(torch_ranks.run(2, _two_sizes, name)) < 1e-4


def _tokens_of_a_block(_rank, size, name):
    model, inputs = tiny_diffusers.build(name)
    stock, lengths = model(**inputs).sample, set()
    xk.SequenceParallel(pools.GROUPS[size], strategy="ring").enable(model)
    xk.SequenceParallel(pools.GROUPS[size], strategy="ring").enable(model)
    model = copy.deepcopy(model)
    model.fuse_qkv_projections()
    model(**inputs)  # a hook would see the first call's probe too
    model.norm_out.register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
    torch.testing.assert_close(model(**inputs).sample, stock, atol=1e-4, rtol=1e-4)
    return lengths


@pytest.mark.parametrize("name", [WAN, FLUX])
def test_enabled_twice_and_then_a_fused_copy(torch_ranks, name):
    assert torch_ranks.run(2, _tokens_of_a_block, name) == [{18}, {17}]


def _with_an_ip_adapter(_rank, size, tokens):
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    model, inputs = tiny_diffusers.build(FLUX)
    model.encoder_hid_proj = torch.nn.Identity()
    for block in model.transformer_blocks:
        block.attn.set_processor(FluxIPAdapterAttnProcessor(32, 8).to(DEVICE))
    model.single_transformer_blocks = torch.nn.ModuleList()
    image = [torch.randn(2, tokens, 8).to(DEVICE)]
    stock = model(**inputs, joint_attention_kwargs={"ip_adapter_image_embeds": image}).sample
    xk.SequenceParallel(pools.GROUPS[size]).enable(model)
    ours = model(**inputs, joint_attention_kwargs={"ip_adapter_image_embeds": image}).sample
    return torch.allclose(ours, stock, atol=1e-4)


@pytest.mark.parametrize("tokens", [4, 9], ids=["as many as a shard of the text", "another number"])
def test_keys_that_the_plan_leaves_whole(torch_ranks, tokens):
    assert all(torch_ranks.run(2, _with_an_ip_adapter, tokens))


def test_what_it_cannot_honour_raises():
    import diffusers

    sp = xk.SequenceParallel()
    with pytest.raises(TypeError, match="a diffusers transformer"):
        xk.SequenceParallel().enable(torch.nn.Linear(1, 1))
    with pytest.raises(NotImplementedError, match="no _cp_plan"):
        sp.enable(diffusers.DiTTransformer2DModel(1, 8, num_layers=1, norm_num_groups=1))
    model, inputs = tiny_diffusers.build(FLUX)
    with pytest.raises(NotImplementedError, match="mlp_tile"):
        sp.enable(model, mlp_tile=4)
    with pytest.raises(ValueError, match="dense_steps is -1"):
        sp.enable(model, sparse={"dense_steps": -1})
    with pytest.raises(ValueError, match="layout"):
        xk.SequenceParallel(layout="zigzag").enable(model)
    sp.enable(model)
    with pytest.raises(NotImplementedError, match="attn_mask"):
        model(
            **inputs, joint_attention_kwargs={"attention_mask": inputs["img_ids"].new_ones(2, 1, 42, 42).tril().bool()}
        )
    with diffusers.attention_backend("_native_math"), pytest.raises(ValueError, match="'native' only"):
        model(**inputs)
    stock = model.transformer_blocks[0].attn.processor
    model.set_attn_processor(type("Mine", (type(stock),), {"__module__": __name__})())
    with pytest.raises(TypeError, match="processor is a Mine"):
        model(**inputs)
    model, inputs = tiny_diffusers.build("Flux2Transformer2DModel")
    with pytest.raises(NotImplementedError, match="kv_cache_mode"):
        sp.enable(model)(**inputs, kv_cache_mode="extract", num_ref_tokens=5)


def _refusals(rank, size):
    from diffusers import MagCacheConfig

    for name in (WAN, FLUX):
        model, inputs = tiny_diffusers.build(name)
        xk.SequenceParallel(pools.GROUPS[size]).enable(model)
        torch.manual_seed(rank)
        with pytest.raises(ValueError, match="ranks 0 and 1 have different hidden_states"):
            model(**inputs | {"hidden_states": torch.randn_like(inputs["hidden_states"])})
        with pytest.raises(ValueError, match="different timestep"):
            model(**inputs | {"timestep": inputs["timestep"] + rank})
        with pytest.raises(ValueError, match="different shapes"):
            model(**inputs | {"encoder_hidden_states": inputs["encoder_hidden_states"][:, rank:]})
        other = copy.deepcopy(model)
        other.proj_out.reset_parameters()
        with pytest.raises(ValueError, match="different weights"):
            other(**inputs)
        model.enable_cache(MagCacheConfig(calibrate=True))
        with pytest.raises(NotImplementedError, match="MagCacheHeadHook"), model.cache_context("step"):
            model(**inputs)
    return True


def test_a_seed_for_each_rank_and_a_cache_that_looks_are_refused(torch_ranks):
    assert all(torch_ranks.run(2, _refusals))


def _cached_steps(_rank, size):
    from diffusers import PyramidAttentionBroadcastConfig

    def steps(enable):
        model, inputs = tiny_diffusers.build(WAN)
        config = PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)
        enable(model).enable_cache(config)
        with torch.no_grad():
            return torch.stack([model(**inputs | {"timestep": inputs["timestep"] + n}).sample for n in range(3)])

    torch.testing.assert_close(steps(xk.SequenceParallel(pools.GROUPS[size]).enable), steps(lambda x: x))
    return True


def test_a_cache_that_goes_by_the_step(torch_ranks):
    assert all(torch_ranks.run(2, _cached_steps))


def _compiled(_rank, size, name):
    model, inputs = tiny_diffusers.build(name)
    torch.compiler.reset()
    stock = model(**inputs).sample
    xk.SequenceParallel(pools.GROUPS[size]).enable(model)
    out = torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs).sample
    out.sum().backward()
    return torch.allclose(out, stock, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [WAN, FLUX, QWEN, "LTXVideoTransformer3DModel", "CogVideoXTransformer3DModel", "HunyuanVideoTransformer3DModel"],
)
@pytest.mark.slow
def test_it_compiles_as_one_graph(torch_ranks, name):
    assert all(torch_ranks.run(2, _compiled, name))
