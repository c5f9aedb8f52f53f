import inspect
import sys

import pytest

import jax_api._runtime.launch
import xkern.jax
import xkern.torch
from tests.commands import python
from tests.machine import GPU

USE = {
    "torch": f"import torch, xkern.torch as xk; x = torch.ones(1, 4, 1, 8, device='{'cuda' if GPU else 'cpu'}')",
    "jax": "import jax.numpy as jnp, xkern.jax as xk; x = jnp.ones((1, 4, 1, 8))",
}
RUN = "print(float(xk.addcmul(x, x, x).sum()))"


def without(*modules):
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))"


def test_the_core_imports_no_framework():
    assert python("-c", "import sys, xkern; print({'torch', 'jax', 'triton'} & set(sys.modules))") == "set()\n"


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "other"), [("torch", "jax"), ("jax", "torch")])
def test_a_front_end_needs_neither_the_other_nor_triton(name, other):
    script = f"{without(other, 'triton', 'jax_triton')}; {USE[name]}; {RUN}; print(float(xk.attention(x, x, x).sum()))"
    assert python("-c", script).split() == ["64.0", "32.0"]


@pytest.mark.parametrize("order", [("torch", "jax"), ("jax", "torch")], ids="-".join)
def test_triton_runs_from_both_in_either_order(order):
    script = "; ".join(f"{USE[name]}; {RUN}" for name in order)
    assert python("-c", script, XKERN_BACKEND="triton", TRITON_INTERPRET=str(int(not GPU))).split() == ["64.0"] * 2


def test_a_cuda_plugin_of_another_version_gets_a_plain_message(monkeypatch):
    monkeypatch.delattr("jaxlib.gpu_triton.TritonKernel")
    with pytest.raises(ImportError, match="CUDA plugin is missing, or of another version"):
        jax_api._runtime.launch._import_jax_triton.__wrapped__()


@pytest.mark.parametrize(
    ("library", "call"),
    [
        ("accelerate", lambda: xkern.torch.SequenceParallel().enable_trainer(None)),
        ("flax", lambda: xkern.jax.flax_attention_fn(mesh=None, axis_name="ring")),
    ],
)
def test_a_missing_library_names_the_install_command(library, call, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {library}"):
        call()


@pytest.mark.parametrize("name", sorted(set(xkern.torch.__all__) & set(xkern.jax.__all__)))
def test_both_front_ends_take_the_same_arguments(name):
    def parameters(api, own):
        found = inspect.signature(getattr(api, name)).parameters.values()
        return [(p.name, p.kind, "dtype" in p.name or p.default) for p in found if p.name not in own]

    assert parameters(xkern.torch, {"group", "async_op", "transport", "out"}) == parameters(xkern.jax, {"axis_name"})
