"""The peers that borrow xkern's arithmetic still compile whole, and give its results."""

import functools

import jax
import pytest
import torch

from benchmarks import decoding, everyday, linear, one_gpu, streaming, topk
from benchmarks.row import TORCH
from tests.commands import python
from tests.machine import DEVICE


@pytest.mark.parametrize("name", ["hif8", "int4", "mxfp4"])
@pytest.mark.parametrize("make_row", [streaming.encode, streaming.decode_and_sum])
def test_formats_without_a_type_compile(make_row, name, monkeypatch):
    monkeypatch.setattr(streaming, "random", lambda *shape: torch.randn(shape, device=DEVICE).bfloat16())
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.manual_seed(0)
    torch.compiler.reset()
    row = make_row(name, 1024, ("copy", 1))
    inputs = row.inputs()
    peer, ours = (row.candidates[key].bind(inputs, None)["forward"]() for key in ("torch.compile", TORCH))
    jax.tree.map(lambda a, b: torch.testing.assert_close(a.flatten(), b.flatten()), peer, ours)


@pytest.mark.parametrize("number", [0, 1, 2, -3])
def test_the_rows_for_one_gpu_compare_like_with_like(number, monkeypatch):
    for module in (one_gpu, decoding):
        monkeypatch.setattr(module, "random", lambda *shape: torch.randn(shape, device=DEVICE))
    row = list(one_gpu.rows(32))[number]
    inputs = row.inputs()
    torch.testing.assert_close(*(row.candidates[x].bind(inputs, None)["forward"]() for x in (TORCH, row.reference)))


@pytest.mark.parametrize("number", range(6))
def test_the_rows_for_linear_attention_make_inputs_that_fit(number, monkeypatch):
    monkeypatch.setattr(linear, "random", lambda *shape: torch.randn(shape, device=DEVICE))
    row = list(linear.rows(3))[number]
    inputs = row.inputs()
    passes = row.candidates[TORCH].bind(inputs, row.gradient(inputs))
    if "backward" in row.passes:
        assert [x.shape for x in passes["backward"]()] == [x.shape for x in inputs[:3]]
    else:
        assert passes["forward"]().shape == inputs[2].shape
    if "eager PyTorch" in row.candidates:
        torch.testing.assert_close(passes["forward"](), row.candidates["eager PyTorch"].bind(inputs, None)["forward"]())


@pytest.mark.parametrize("number", [1, 2, -3, -1])
def test_the_rows_for_top_k_attention_make_inputs_that_fit(number, monkeypatch):
    monkeypatch.setattr(topk, "random", lambda *shape: torch.randn(shape, device=DEVICE))
    row = list(topk.rows(5, 4))[number]
    inputs = row.inputs()
    passes = row.candidates[TORCH].bind(inputs, row.gradient(inputs))
    assert passes.keys() == row.passes.keys() and passes["forward"]().shape[:2] == inputs[0].shape[:2]


def test_top_k_and_dense_attention_agree_where_no_key_is_left_out(monkeypatch):
    monkeypatch.setattr(topk, "random", lambda *shape: torch.randn(shape, device=DEVICE))
    row = topk.against_dense(6, 4, heads=2)
    inputs = row.inputs()
    torch.testing.assert_close(*(x.bind(inputs, None)["forward"]() for x in row.candidates.values()), atol=1e-3, rtol=0)


def test_the_everyday_rows_are_distinct_and_compare_like_with_like(monkeypatch):
    assert len({row.name for row in everyday.rows()}) == 7 + 30
    monkeypatch.setattr(everyday, "random", lambda *shape: torch.randn(shape, device=DEVICE))
    row = everyday.row("", everyday.Shape(4, 2, 8, batch=2, length=9), 1.0)
    inputs = row.inputs()
    q, k, v = (x.transpose(1, 2) for x in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(row.candidates[TORCH].bind(inputs, None)["forward"](), expected.transpose(1, 2))


@pytest.mark.slow
@pytest.mark.cpu
def test_the_rows_for_one_rank_of_several_compare_like_with_like():
    assert len(python("-m", "tests.split_rows").splitlines()) == 5
