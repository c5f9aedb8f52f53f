import numpy as np
import pytest

from tests import capture
from tests.attention_cases import GLUON, check_ring
from tests.fronts import TORCH
from tests.machine import GPU


@pytest.mark.parametrize("name", ["auto", pytest.param("triton", marks=pytest.mark.gpu), GLUON])
@pytest.mark.parametrize("layer", [capture.USUAL, pytest.param(capture.SINK, marks=pytest.mark.gpu)])
def test_ring_on_a_real_models_activations(ranked, name, layer):
    # A CPU takes a quarter of the tokens.
    qkv = [x[:, : 2048 if GPU else 512].astype("bfloat16") for x in capture.load(layer)]
    size = 4 if ranked is TORCH else 2
    check_ring(ranked, np.random.default_rng(0), size, qkv, layout="zigzag", causal=True, backend=name)
