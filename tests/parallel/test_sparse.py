"""`sparse=` equals a call with the mask that the estimator gives for the whole sequence."""

import jax
import numpy as np
import pytest

import xkern.jax
from tests.attention_cases import make_grads, make_qkv, run_ring
from tests.fronts import TORCH
from tests.oracles import assert_attention, visibility

SPARSE = {"threshold": 0.5, "block_size": 64}


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"causal": True, "layout": "zigzag", "segment_ids": (np.arange(400) >= 130)[None].astype(np.int32)}),
        (3, {"layout": "striped", "seq_len": 350, "joint_len": 10}),
        (1, {"seq_len": 350, "causal": True}),
    ],
)
def test_the_estimated_mask_applies_in_both_passes(ranked, rng, size, options):
    q, k, v = make_qkv(rng, "bfloat16", 400, heads=3, dim=16)
    qkv, grads = (q * q.dtype.type(6), k, v), make_grads(rng, q)
    real = np.r_[: options.get("seq_len", 400), 400 - options.get("joint_len", 0) : 400]
    masks = {name: options[name] for name in ("causal", "segment_ids") if name in options}
    blocks = TORCH("estimate_block_mask", qkv[0][:, real], k[:, real], **SPARSE, **{"causal": False} | masks)
    mask, dense = np.zeros((1, 3, 400, 400), bool), visibility((1, len(real), 3, 16), len(real), **masks)
    mask[:, :, real[:, None], real] = dense & blocks.repeat(64, 2).repeat(64, 3)[..., : len(real), : len(real)]
    assert mask.sum() < 0.97 * dense.sum()
    assert_attention(run_ring(ranked, size, qkv, grads, strategy="auto", sparse=SPARSE, **options), *qkv, mask, grads)


@pytest.mark.cpu
def test_global_arrays_of_any_length(rng):
    q, k, v = make_qkv(rng, "float32", 333, dim=16)
    mesh, options = jax.sharding.Mesh(jax.devices()[:4], ("x",)), {"causal": True, "block_size": 64}
    out = xkern.jax.sharded_attention(q * 6, k, v, mesh=mesh, axis_name="x", strategy="auto", sparse={}, **options)
    blocks = np.asarray(xkern.jax.estimate_block_mask(q * 6, k, **options))
    assert_attention([np.asarray(out)], q * 6, k, v, visibility(q.shape, 333, block_mask=blocks, **options))
