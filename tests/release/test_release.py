"""What was released keeps working. Nothing in this folder changes, so it uses no helper from outside it."""

import importlib
import importlib.metadata
import json
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import xkern
import xkern.jax
import xkern.torch
from tests.release import surface
from tests.release.models import FORMATS, STORED

RELEASED = json.loads((STORED / "surface.json").read_text())


def test_every_released_call_still_binds():
    """A parameter keeps its name, place and default. New ones are optional, and a required one may become so."""
    today = surface.signatures()
    for function, released in RELEASED["signatures"].items():
        old, new = ({x.split("|")[0]: x.split("|", 2)[1:] for x in listed} for listed in (released, today[function]))
        positional = [[name for name, (kind, _) in x.items() if kind.startswith("POSITIONAL")] for x in (old, new)]
        assert positional[1][: len(positional[0])] == positional[0], function
        for name, (kind, default) in old.items():
            assert new[name][0] == kind and default in ("", new[name][1]), (function, name)
        assert all(default or kind.startswith("VAR") for name, (kind, default) in new.items() if name not in old), (
            function
        )


def test_every_released_op_call_still_binds():
    today = surface.schemas()
    for name, released in RELEASED["schemas"].items():
        assert torch._C.parse_schema(today[name]).is_backward_compatible_with(torch._C.parse_schema(released)), name


def test_the_command(capsys, monkeypatch):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="xkern") or [None]
    main = script.load() if script else importlib.import_module("xkern.cli").main
    for arguments in (["--version"], ["check", "--help"]):
        monkeypatch.setattr(sys, "argv", ["xkern", *arguments])
        with pytest.raises(SystemExit, match="0"):
            main()
    assert capsys.readouterr().out.startswith(f"{xkern.__version__}\nusage: xkern check")


@pytest.mark.parametrize("name", FORMATS)
def test_stored_bytes_and_scales(name):
    with np.load(STORED / "formats.npz") as stored:
        x, data, scales, values = (stored[key] for key in ("x", f"{name}.data", f"{name}.scales", f"{name}.values"))
    for api, array, host in ((xkern.torch, torch.tensor, torch.Tensor.numpy), (xkern.jax, jnp.asarray, np.asarray)):
        ours, our_scales = api.quantize(array(x), name)
        np.testing.assert_array_equal(host(ours.view(array(data).dtype)), data)
        np.testing.assert_array_equal(host(our_scales), scales)
        np.testing.assert_array_equal(host(api.dequantize(array(data).view(ours.dtype), array(scales), name)), values)


@pytest.mark.parametrize("name", ["one_process", "two_ranks", "jax_mesh"])
def test_a_released_program(name):
    """The first two also set XKERN_BACKEND and XKERN_CHECK, and open the exported programs and the training state."""
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", f"tests.release.programs.{name}"]
    done = subprocess.run(command, env=os.environ | on_cpu, cwd=STORED.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
