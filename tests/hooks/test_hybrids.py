"""Models whose layers are convolutions and recurrences, beside attention or without it."""

import copy
from unittest import mock

import pytest
import torch

import xkern.torch as xk
from tests.hooks.common import assert_stock, build, checkpointed, enable, packed, padded, tokens
from tests.sweep_models import errors, judge, judge_generation, listed, loss_and_gradients
from torch_api import linear
from torch_api.hooks.transformers import mixers

ONE_OF_EACH = ["qwen3_5_text", "kimi_linear", "falcon_h1", "lfm2", "mamba2"]
OTHERS = ["bamba", "granitemoehybrid", "lara_mini", "lfm2_moe", "lfm3", "nemotron_h", "olmo_hybrid", "qwen3_next"]


def each_alone(model, ids):
    """The loss and gradients of `packed(ids)`, from a call for each document."""
    model.zero_grad()
    logits = torch.cat([model(x, use_cache=False).logits for x in ids.split([9, 1, ids.shape[1] - 10], 1)], 1)
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return loss.detach().view(1), torch.cat([x.flatten() for x in gradients])


def _packed(_rank, size, kind, reentrant):
    model = build(kind, "eager").train()
    alone = each_alone(model, tokens())
    assert errors(loss_and_gradients(model, packed(tokens())), alone)[1] > 0.01, "the stock model leaks"
    return assert_stock(checkpointed(model, reentrant), packed(tokens()), size, stock=alone)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("qwen3_5_text", 3),
        *((x, 2) for x in ONE_OF_EACH),
        *(pytest.param(x, 2, marks=pytest.mark.sweep) for x in OTHERS),
    ],
)
def test_packed_documents_stay_apart_under_checkpointing(torch_ranks, kind, size):
    assert all(torch_ranks.run(size, _packed, kind, size == 3))


def _padded(_rank, size, kind):
    return assert_stock(build(kind, "sdpa" if kind != "mamba2" else "eager"), padded(tokens()), size)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2"])
def test_padding_with_the_default_cache(torch_ranks, kind):
    assert all(torch_ranks.run(3, _padded, kind))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1", "mamba2"])
def test_the_stream_is_flat_and_it_generates(torch_ranks, kind):
    assert [(verdict, is_flat) for verdict, _, is_flat in torch_ranks.run(2, judge, kind)] == [("right", True)] * 2
    assert [verdict for verdict, _ in torch_ranks.run(4, judge_generation, kind)] == ["right"] * 4
    assert kind in listed("trains and generates, flat")


def _beams_and_drafts(_rank, size):
    stock, ids = build("falcon_h1", "eager"), tokens(length=3)
    model, options = enable(copy.deepcopy(stock), size), {"max_new_tokens": 4, "num_beams": 2}
    assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))
    with pytest.raises((NotImplementedError, ValueError), match=r"drafts|assisted"):
        model.generate(ids[:1].repeat(1, 3), max_new_tokens=4, prompt_lookup_num_tokens=2)


def test_beams_after_a_prompt_shorter_than_the_convolution_and_no_drafts(torch_ranks):
    torch_ranks.run(2, _beams_and_drafts)


def _compiled(_rank, size):
    model = build("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    run = lambda x: torch.compile(x, backend="aot_eager", fullgraph=True)  # noqa: E731
    return assert_stock(model, packed(tokens()), size, run, stock=each_alone(model, tokens()))


@pytest.mark.slow
def test_compiled(torch_ranks):
    assert all(torch_ranks.run(2, _compiled))


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_enable_kernels_keeps_documents_apart_and_leaves_other_models_alone(kind):
    stock = build(kind, "eager").train()
    model = checkpointed(xk.enable_kernels(copy.deepcopy(stock)))
    with mock.patch.object(linear, "causal_conv", wraps=linear.causal_conv) as convolve:
        alone = each_alone(stock, tokens())
        assert not convolve.called
        assert max(errors(loss_and_gradients(model, packed(tokens())), alone)) < 1e-4 and convolve.called


def test_enable_kernels_refuses_to_pack_a_recurrence_that_it_lacks():
    model = xk.enable_kernels(build("jamba", "eager"))
    model(tokens(), use_cache=False)
    with pytest.raises(NotImplementedError, match="the batch is packed"):
        model(**packed(tokens()))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2"])
def test_gradients_pass_through_a_cache(kind):
    def gradients(model):
        first = model(tokens()[:, :14], use_cache=True)
        model(tokens()[:, 14:], cache=first.cache, use_cache=True).logits.square().sum().backward()
        return torch.cat([x.grad.flatten() for x in model.parameters()])

    whole = build(kind, "eager")
    whole(tokens()).logits[:, 14:].square().sum().backward()
    expected = torch.cat([x.grad.flatten() for x in whole.parameters()])
    assert errors([gradients(xk.enable_kernels(build(kind, "eager")))], [expected])[0] < 1e-4


@pytest.mark.parametrize("kind", ["lfm2", "deepseek_v32"])
def test_a_transformers_whose_layers_drop_the_keyword_is_refused(kind, monkeypatch):
    model = build(kind, "eager")
    monkeypatch.setattr(mixers.transformers, "__version__", "5.26.0")
    for use in (xk.enable_kernels, lambda x: xk.SequenceParallel().enable(x)(tokens())):
        with pytest.raises(NotImplementedError, match=r"need transformers 5\.27 or later"):
            use(copy.deepcopy(model))
