"""A workload that missed its table entry would time one tile under every candidate's name."""

import pytest
import torch

import torch_api._runtime.framework
from benchmarks import decoding, tune
from tests.launches import instead
from xkern.framework import Target
from xkern.launch import tiles

ATTENTION = [name for name, (key, *_) in tune.WORKLOADS.items() if key in tiles.HOPPER or key in tiles.HOPPER_FP32]


@pytest.mark.cpu
@pytest.mark.parametrize("name", ATTENTION)
def test_an_attention_workload_runs_the_tile_that_it_tunes(monkeypatch, name):
    plans = []

    def note(plan, _inputs):
        plans.append(plan)
        return [spec and torch.empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in plan.outputs]

    monkeypatch.setattr(torch_api._runtime.framework, "launcher", instead(note))
    monkeypatch.setattr(torch_api._runtime.framework, "device_target", lambda _: Target(True, 90))
    for module in (tune, decoding):
        monkeypatch.setattr(module, "random", lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype))
    key, _, setup = tune.WORKLOADS[name]
    usual = tune.table_of(key)[key]
    tune.apply(key, usual._replace(stages=7))
    try:
        setup()()
    finally:
        tune.apply(key, usual)
    assert plans[-1].stages == 7
