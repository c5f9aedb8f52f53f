import copy

import pytest
import torch

import xkern.torch as xk
from tests import tiny_diffusers
from tests.hooks.common import (
    CHUNKED,
    build,
    checkpointed,
    gemma_with_an_image,
    packed,
    padded,
    qwen_with_an_image,
    tokens,
)
from tests.machine import DEVICE
from tests.sweep_models import errors, loss_and_gradients

SEQ2SEQ, MASKED = {"head": "AutoModelForSeq2SeqLM"}, {"head": "AutoModelForMaskedLM", "is_decoder": False}
MODELS = {
    "llama": {},
    "gemma2": {},
    "gpt_oss": {},
    "llama4_text": CHUNKED,
    "bert": MASKED,
    "modernbert": MASKED | {"local_attention": 6},
    "t5": SEQ2SEQ | {"is_decoder": False, "decoder_start_token_id": 1},
    "bart": SEQ2SEQ | {"is_decoder": False},
}


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls, so that a model that was left alone cannot pass."""
    from torch_api._runtime import eager_attention

    calls, bind = [], eager_attention.bind
    monkeypatch.setattr(eager_attention, "bind", lambda *given: calls.append(given) or bind(*given))
    return calls


def assert_stock(model, batch, calls, run=lambda x: x):
    stock = loss_and_gradients(model, batch)
    found = errors(loss_and_gradients(run(xk.enable_kernels(model)), batch), stock)
    assert calls and found[0] < 1e-5 and found[1] < 1e-4, found


@pytest.mark.parametrize("kind", MODELS)
def test_training_with_padding(kind, calls):
    assert_stock(build(kind, "eager", **MODELS[kind]), padded(tokens()), calls)
    assert all(operands.mask is None for operands, *_ in calls)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_packed_documents_under_checkpointing(kind, calls):
    assert_stock(checkpointed(build(kind, "eager")).train(), packed(tokens()), calls)
    assert all(operands.mask is None for operands, *_ in calls)


def test_a_model_on_flash_attention_keeps_its_rule_for_packing():
    batch, model = packed(tokens()[:1]), build()
    stock = loss_and_gradients(model, batch)
    model.config._attn_implementation = "flash_attention_2"
    assert max(errors(loss_and_gradients(xk.enable_kernels(model), batch | {"use_cache": True}), stock)) < 1e-4


@pytest.mark.parametrize("make", [qwen_with_an_image, gemma_with_an_image])
def test_images(make, calls):
    assert_stock(*make(), calls)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_of_the_users_own(dtype, calls):
    visible = (torch.rand(2, 1, 23, 23) < 0.5).to(DEVICE) | torch.eye(23, dtype=torch.bool, device=DEVICE)
    mask = visible if dtype == torch.bool else torch.where(visible, 0, torch.finfo(dtype).min)
    assert_stock(build(), {"input_ids": tokens(), "labels": tokens(), "attention_mask": mask}, calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_generate(kind, cache):
    model, batch = build(kind, "eager", **MODELS[kind]), padded(tokens(length=11))
    batch = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"][:1].repeat(2, 1)}
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    stock, ours = (
        torch.stack(x.generate(**batch, **options).logits) for x in (model, xk.enable_kernels(copy.deepcopy(model)))
    )
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [padded, packed])
def test_compiled(make):
    model, batch = build(num_hidden_layers=1), make(tokens())
    stock = loss_and_gradients(model, batch)
    compiled = torch.compile(xk.enable_kernels(model), backend="aot_eager", fullgraph=True)
    assert max(errors(loss_and_gradients(compiled, batch), stock)) < 1e-4


def test_a_compiled_step_on_a_static_cache():
    from transformers import StaticCache

    def steps(model):
        cache = StaticCache(model.config, 16)
        model(tokens()[:, :5], past_key_values=cache)
        step = torch.compile(model, backend="aot_eager", fullgraph=True) if model is ours else model
        return [step(tokens()[:, n, None], past_key_values=cache).logits for n in (5, 6)]

    stock, ours = build(num_hidden_layers=1), xk.enable_kernels(build(num_hidden_layers=1))
    with torch.no_grad():
        torch.testing.assert_close(steps(ours), steps(stock))


def test_attention_dropout_acts_in_training_alone():
    model = xk.enable_kernels(build(attention_dropout=0.5))
    first, second, trained = model(tokens()).logits, model(tokens()).logits, model.train()(tokens()).logits
    assert torch.equal(first, second) and not torch.allclose(first, trained, atol=1e-2)


def test_what_it_cannot_serve_is_refused():
    for kind in ("bloom", "mamba"):
        with pytest.raises(NotImplementedError, match="attention interface"):
            xk.enable_kernels(build(kind, "eager"))
    with pytest.raises(NotImplementedError, match="its own attention"):
        xk.enable_kernels(build("doge", "eager"))(tokens())
    with pytest.raises(NotImplementedError, match="output_attentions"):
        xk.enable_kernels(build())(tokens(), output_attentions=True)
    with pytest.raises(TypeError, match="model"):
        xk.enable_kernels(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("order", [1, -1])
def test_beside_enable(order, calls):
    model, batch = build(), padded(tokens())
    stock = loss_and_gradients(model, batch)
    for enable in (xk.enable_kernels, xk.SequenceParallel().enable)[::order]:
        enable(model)
    assert max(errors(loss_and_gradients(model, batch), stock)) < 1e-4 and calls


def denoised(model, inputs):
    model.zero_grad()
    out = model(**inputs)[0]
    out.square().sum().backward()
    return out.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize(
    "name", ["FluxTransformer2DModel", "LTXVideoTransformer3DModel", "QwenImageTransformer2DModel"]
)
def test_a_diffusers_transformer_under_checkpointing(name, calls):
    model, inputs = tiny_diffusers.build(name)
    stock = denoised(model, inputs)
    model.enable_gradient_checkpointing()
    assert max(errors(denoised(xk.enable_kernels(model), inputs), stock)) < 1e-5 and calls


def test_a_compiled_diffusers_transformer():
    model, inputs = tiny_diffusers.build("WanTransformer3DModel")
    stock, graphs = denoised(model, inputs), []
    compiled = torch.compile(xk.enable_kernels(model), backend=lambda x, _: graphs.append(x) or x, fullgraph=True)
    assert max(errors(denoised(compiled, inputs), stock)) < 1e-5
    assert "xkern.attention" in graphs[0].code and "scaled_dot_product" not in graphs[0].code


def test_a_pipeline_with_a_u_net(calls):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [32]}
    pipeline = DDIMPipeline(UNet2DModel(8, layers_per_block=1, **blocks), DDIMScheduler()).to(DEVICE)

    def picture(pipeline):
        return pipeline(num_inference_steps=1, generator=torch.manual_seed(0), output_type="np").images

    stock = picture(pipeline)
    assert abs(picture(xk.enable_kernels(pipeline)) - stock).max() < 1e-3 and calls


def test_a_diffusers_backend_that_would_pass_xkern_by_is_refused():
    model, _ = tiny_diffusers.build("WanTransformer3DModel")
    model.blocks[1].attn1.set_attention_backend("flex")
    with pytest.raises(ValueError, match="backend is 'flex'"):
        xk.enable_kernels(model)
