import inspect

import jax
import numpy as np
import pytest

import xkern.jax as xk
from tests.attention_cases import make_qkv
from tests.oracles import normal

RNG = np.random.default_rng(1)
CASES = {
    "causal, more keys": (5, 9, {"is_causal": True}),
    "causal, more queries": (9, 5, {"is_causal": True, "scale": 0.3}),
    "a window": (7, 9, {"local_window_size": 2}),
    "a causal window": (9, 9, {"local_window_size": (3, 1), "is_causal": True}),
    "a mask of keys": (7, 9, {"mask": np.arange(9) < np.int32([9, 4])[:, None, None, None]}),
    "lengths, a mask and a bias": (
        7,
        9,
        {
            "query_seq_lengths": np.int32([7, 3]),
            "key_value_seq_lengths": np.int32([2, 9]),
            "mask": (RNG.random((4, 7, 9)) < 0.6) | (np.arange(9) == 0),
            "bias": RNG.integers(-2, 2, (7, 9), "int32"),
        },
    ),
}


def test_the_signature_is_the_originals():
    ours, theirs = (inspect.signature(x.dot_product_attention).parameters.values() for x in (xk, jax.nn))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_the_originals(rng, case):
    queries, keys, options = CASES[case]
    qkv = make_qkv(rng, "float32", queries, keys, batch=2, heads=4, kv_heads=2, dim=8)

    def run(function):
        out, pullback = jax.vjp(lambda *x: function(*x, **options), *qkv)
        return out, *pullback(qkv[0])

    with jax.default_matmul_precision("highest"):
        ours, theirs = (jax.jit(run, static_argnums=0)(x.dot_product_attention) for x in (xk, jax.nn))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_without_a_batch_and_with_the_residual(rng):
    qkv = [normal(rng, (6, 2, 8), "bfloat16") for _ in range(3)]
    ours, theirs = (x.dot_product_attention(*qkv, return_residual=True, implementation="xla") for x in (xk, jax.nn))
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a.astype("f4"), b.astype("f4"), atol=2e-2)


@pytest.mark.parametrize(
    "options",
    [{"implementation": "flash"}, {"local_window_size": -1}, {"query_seq_lengths": [1, 2]}, {"mask": np.ones((4, 4))}],
    ids=str,
)
def test_errors_name_the_argument(rng, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        xk.dot_product_attention(*make_qkv(rng, "float32", 4), **options)
