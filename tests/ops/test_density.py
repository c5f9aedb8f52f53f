import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch

import xkern.jax
import xkern.torch
from tests.fronts import JAX, TORCH
from tests.machine import GPU
from xkern import DensityObserver

HALF = np.array([[[[1, 0, 0, 1]]]], bool)
FULL = np.ones((1, 2, 3, 3), bool)
DIAGONAL = FULL & np.eye(3, dtype=bool)


@pytest.fixture(autouse=True)
def observer():
    DensityObserver.complete_reset()
    DensityObserver.enable()
    yield
    DensityObserver.disable()


@pytest.mark.parametrize(("causal", "q_offset"), [(True, 0), (True, 133), (True, -2), (False, 0)])
def test_block_density(front, backend, rng, causal, q_offset):
    mask = rng.random((2, 3, 37, 170)) < 0.4
    counts = np.array([[j <= i + q_offset or not causal for j in range(170)] for i in range(37)])
    selected, total = front("block_density", mask, causal=causal, q_offset=q_offset, backend=backend)
    np.testing.assert_array_equal(selected, (mask & counts).sum((2, 3)))
    np.testing.assert_array_equal(total, np.full((2, 3), counts.sum()))


def test_a_prefill_chunk(front, backend):
    for offset in ({"q_offset": 3}, {}):
        assert [x.item() for x in front("block_density", HALF, backend=backend, **offset)] == [2, 4]
    front("observe_density", 0, HALF)
    assert DensityObserver.get_overall_density() == 0.5


@pytest.mark.parametrize("convert", [np.asarray, TORCH.array, JAX.array], ids=["numpy", "torch", "jax"])
def test_records_and_summary(convert, capsys):
    DensityObserver.set_mode("offload")
    records = [(0, FULL, None), (0, DIAGONAL, None), (5, HALF, 3)]
    assert [DensityObserver.record(n, convert(x), q_offset=at) for n, x, at in records] == [1, 0.5, 0.5]
    assert DensityObserver.get_min_density() == (5, 0.5)
    assert json.loads(json.dumps(DensityObserver.get_summary())) == {
        "mode": "offload",
        "overall_density": 2 / 3,
        "per_layer_density": {"0": 0.75, "5": 0.5},
        "num_layers": 2,
        "last_mask_shape": {"q_blocks": 1, "k_blocks": 4},
        "selected_blocks": 20,
        "total_blocks": 28,
    }
    DensityObserver.print_summary()
    assert "Min density: 0.5000 (layer 5)" in capsys.readouterr().out
    DensityObserver.complete_reset()
    assert DensityObserver.get_summary()["mode"] == "unknown"
    assert (DensityObserver.get_overall_density(), DensityObserver.get_min_density()) == (0.0, (-1, 0.0))
    assert DensityObserver.record(0, convert(FULL[:, :, :0, :0])) == 1.0


def test_switched_off_it_touches_nothing():
    DensityObserver.disable()
    assert DensityObserver.record(0, object()) == 0.0
    xkern.torch.observe_density(0, object())
    assert not jax.make_jaxpr(lambda mask: xkern.jax.observe_density(0, mask))(FULL).eqns
    assert DensityObserver.get_per_layer_density() == {}


def test_a_chunk_without_an_offset_warns_once():
    with pytest.warns(UserWarning, match="q_offset=3") as caught:
        assert [DensityObserver.record(0, HALF) for _ in range(2)] == [1, 1]
    assert len(caught) == 1


def test_threads_lose_no_record():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: DensityObserver.record(n % 3, DIAGONAL), range(600)))
    assert DensityObserver.get_summary()["selected_blocks"] == 600 * 6


def test_torch_compile_follows_the_switch():
    @torch.compile(fullgraph=True, backend="inductor" if GPU else "aot_eager")
    def layer(mask):
        xkern.torch.observe_density(2, ~mask)
        return mask.sum()

    for switch in (DensityObserver.disable, DensityObserver.enable, DensityObserver.enable):
        switch()
        layer(TORCH.array(~DIAGONAL))
    assert DensityObserver.get_per_layer_density() == {2: 0.5}
    assert DensityObserver.get_summary()["selected_blocks"] == 12


def test_jit_records_only_if_traced_while_on():
    def layers(masks):
        jax.lax.scan(lambda n, mask: (n + 1, xkern.jax.observe_density(n, mask)), 0, masks)

    masks, compiled = np.stack([FULL, DIAGONAL]), jax.jit(layers)
    DensityObserver.disable()
    compiled(masks)
    DensityObserver.enable()
    compiled(masks)
    assert DensityObserver.get_per_layer_density() == {}
    compiled.clear_cache()
    compiled(masks)
    assert DensityObserver.get_per_layer_density() == {0: 1.0, 1: 0.5}


def test_eager_observation(front):
    front.api.observe_density(1, front.array(HALF), q_offset=3)
    assert DensityObserver.get_per_layer_density() == {1: 0.5}


@pytest.mark.gpu
def test_observing_does_not_wait():
    mask = TORCH.array(DIAGONAL)
    xkern.torch.observe_density(0, mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        xkern.torch.observe_density(0, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert DensityObserver.get_summary()["selected_blocks"] == 12


def test_plot(tmp_path):
    with pytest.raises(ValueError, match="no records"):
        DensityObserver.plot(tmp_path / "map.png")
    DensityObserver.record(0, DIAGONAL)
    DensityObserver.plot(tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
