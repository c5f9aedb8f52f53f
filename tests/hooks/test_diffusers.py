import pytest
import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools

pytestmark = pytest.mark.cpu


def wan(per_token_time):
    """35 tokens, which neither 2 nor 3 divides."""
    from diffusers import WanTransformer3DModel

    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 16}
    model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=2, **sizes)
    timestep = torch.randint(0, 999, (2, 35) if per_token_time else (2,))
    inputs = {"hidden_states": torch.randn(2, 4, 1, 10, 14), "encoder_hidden_states": torch.randn(2, 6, 8)}
    return model, model.blocks, inputs | {"timestep": timestep}


def flux(controlled):
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)}
    model = FluxTransformer2DModel(
        num_layers=2, num_single_layers=2, attention_head_dim=16, num_attention_heads=2, **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 35, 4), "encoder_hidden_states": torch.randn(2, 6, 8)}
    inputs |= {"pooled_projections": torch.randn(2, 8), "timestep": torch.rand(2)}
    inputs |= {"img_ids": torch.rand(35, 3) * 9, "txt_ids": torch.rand(6, 3)}
    if controlled:
        inputs |= {f"controlnet_{kind}_samples": [torch.randn(2, 35, 32)] for kind in ("block", "single_block")}
    return model, model.single_transformer_blocks, inputs


def _against_stock(_rank, size, build, variant):
    torch.manual_seed(0)
    model, blocks, inputs = build(variant)

    def run():
        model.zero_grad()
        out = model(**inputs).sample
        out.square().sum().backward()
        return out, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

    stock, stock_gradients = run()
    xk.enable_diffusers(model, group=pools.GROUPS[size])
    lengths = set()
    blocks[-1].register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
    if variant:
        model.enable_gradient_checkpointing()
    out, gradients = run()
    dist.all_reduce(gradients, group=pools.GROUPS[size])
    torch.testing.assert_close(out, stock, atol=1e-5, rtol=1e-5)
    assert (gradients / size - stock_gradients).norm() < 1e-5 * stock_gradients.norm()
    return lengths


@pytest.mark.parametrize(("size", "variant"), [(2, False), (3, False), (3, True)])
@pytest.mark.parametrize("build", [wan, flux])
def test_outputs_and_mean_gradients_are_the_stock_ones(torch_ranks, build, size, variant):
    assert torch_ranks.run(size, _against_stock, build, variant) == [{-(-35 // size)}] * size


def test_what_it_cannot_honour_raises():
    with pytest.raises(TypeError, match="WanTransformer3DModel or FluxTransformer2DModel"):
        xk.enable_diffusers(torch.nn.Linear(1, 1))
    model, _, inputs = flux(False)
    xk.enable_diffusers(model)
    with pytest.raises(TypeError, match="the stock FluxAttnProcessor"):
        xk.enable_diffusers(model)
    with pytest.raises(NotImplementedError, match="attention_mask"):
        model(**inputs, joint_attention_kwargs={"attention_mask": torch.ones(2, 41, dtype=torch.bool)})


def _refusals(rank, size):
    from diffusers import FirstBlockCacheConfig

    for build in (wan, flux):
        torch.manual_seed(0)
        model, _, inputs = build(False)
        xk.enable_diffusers(model, group=pools.GROUPS[size])
        torch.manual_seed(rank)
        with pytest.raises(ValueError, match="ranks 0 and 1 have different hidden_states"):
            model(**inputs | {"hidden_states": torch.randn_like(inputs["hidden_states"])})
        with pytest.raises(ValueError, match="different temb"):
            model(**inputs | {"timestep": inputs["timestep"] + rank})
        model.enable_cache(FirstBlockCacheConfig(threshold=0.1))
        with pytest.raises(NotImplementedError, match="FBCHeadBlockHook"), model.cache_context("step"):
            model(**inputs)
    return True


def test_a_seed_for_each_rank_and_a_cache_that_looks_are_refused(torch_ranks):
    assert all(torch_ranks.run(2, _refusals))


def _compiled(_rank, size, build):
    torch.manual_seed(0)
    model, _, inputs = build(False)
    with torch.no_grad():
        stock = model(**inputs).sample
        xk.enable_diffusers(model, group=pools.GROUPS[size])
        return torch.allclose(torch.compile(model, backend="eager", fullgraph=True)(**inputs).sample, stock, atol=1e-5)


@pytest.mark.parametrize("build", [wan, flux])
@pytest.mark.slow
def test_it_compiles_as_one_graph(torch_ranks, build):
    assert all(torch_ranks.run(2, _compiled, build))
