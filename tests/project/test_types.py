"""A type checker knows what the attention functions return."""

import re
from pathlib import Path

import pytest

import xkern.jax
import xkern.torch
from tests.commands import python

CALLS = """
from typing import assert_type

import jax, torch, xkern.jax, xkern.torch

def calls(t: torch.Tensor, a: jax.Array, mesh: jax.sharding.Mesh) -> None:
    assert_type(xkern.torch.attention(t, t, t, causal=True), torch.Tensor)
    assert_type(xkern.torch.ring_attention(t, t, t, sinks=t, return_lse=True), tuple[torch.Tensor, torch.Tensor])
    assert_type(xkern.torch.all_reduce(t), torch.Tensor)
    assert_type(xkern.torch.reduce_scatter(t, async_op=True).wait(), torch.Tensor)
    assert_type(xkern.torch.lse_merge(t, t, t, t), tuple[torch.Tensor, torch.Tensor])
    assert_type(xkern.jax.attention(a, a, a, return_lse=True), tuple[jax.Array, jax.Array])
    assert_type(xkern.jax.sharded_attention(a, a, a, mesh=mesh, axis_name="ring", layout="zigzag"), jax.Array)
    xkern.torch.attention(t, t, t, casual=True)  # type: ignore[call-overload]
"""


@pytest.mark.cpu
@pytest.mark.slow
def test_results_have_their_types(tmp_path):
    (path := tmp_path / "calls.py").write_text(CALLS)
    assert python("-m", "mypy", path).startswith("Success")


@pytest.mark.parametrize("api", [xkern.torch, xkern.jax])
def test_the_stub_has_every_public_name(api):
    stub = Path(f"{api.__file__}i").read_text()
    assert set(api.__all__) <= set(re.findall(r"(?:def| as) (\w+)", stub))
