"""Arguments as users really pass them give the same result as clean ones."""

import sys

import jax
import numpy as np
import pytest
import torch

import torch_api._runtime.framework
import xkern.jax
import xkern.torch as xk
from tests.attention_cases import make_qkv
from tests.fronts import JAX, to_numpy, to_torch
from tests.machine import DEVICE
from tests.oracles import assert_attention, assert_same_bits, normal, visibility
from torch_api._runtime import vendors
from xkern import DensityObserver
from xkern.attention.backends import table
from xkern.attention.backends.portable import PortableBackend
from xkern.framework import Target

RNG = np.random.default_rng(0)
QKV, X, BOUNDS = make_qkv(RNG, "float32", 12), normal(RNG, (12, 128)), np.array([0, 5, 12], np.int32)
PART, MASK = (QKV[0], normal(RNG, (1, 2, 12))), RNG.random((1, 2, 3, 3)) < 0.5
RANGES = np.arange(12, dtype=np.int32)[None]
CALLS = {
    "attention": (QKV, {"causal": True, "scale": 0.5, "window": (3, 0), "softcap": 4.0, "return_lse": True}),
    "ring_attention": (QKV, {"seq_len": 7, "joint_len": 2, "block_size": 64, "deterministic": True}),
    "to_ring_order": ((X, 5, "zigzag"), {"axis": 0, "pad_value": 2.0}),
    "from_ring_order": ((X, 3, "striped"), {"axis": 0, "seq_len": 7}),
    "addcmul": ((X, X, X), {"value": 2.0}),
    "lse_merge": ((*PART, *PART), {"log_base": 2.0}),
    "lse_merge_many": (PART, {"log_base": 2.0}),
    "mean_pool": ((X, BOUNDS, 7), {"kernel_size": 4, "stride": 2, "keep_tail": True, "fill": 0.5}),
    "nosa_mean_pooling": ((X, BOUNDS, 7, 4, 2), {}),
    "estimate_block_mask": (QKV[:2], {"threshold": 0.5, "stride": 4, "block_size": 64, "causal": False}),
    "topk_attention": ((*QKV[:2], None, RANGES[..., None]), {"value_size": 2, "scale": 0.5, "return_lse": True}),
    "select_topk": ((QKV[0], QKV[1][:, :, 0], QKV[0][..., 0], RANGES // 2, RANGES, 2), {}),
    "block_density": ((MASK,), {"causal": True, "q_offset": 1}),
}
NUMPY_TYPES = {bool: np.bool_, int: np.int64, float: np.float32, str: np.str_}


@pytest.mark.parametrize("name", CALLS)
def test_numpy_scalars_and_arrays_without_axes(front, name):
    def call(wrap):
        def convert(x):
            if isinstance(x, np.ndarray):
                return front.array(x)
            return wrap(x) if not isinstance(x, str) or wrap is as_numpy else x

        args, kwargs = jax.tree.map(convert, CALLS[name])
        return [to_numpy(x) for x in jax.tree.leaves(getattr(front.api, name)(*args, **kwargs))]

    def as_numpy(x):
        return NUMPY_TYPES[type(x)](x)

    expected = call(lambda x: x)
    for wrap in (as_numpy, np.asarray, lambda x: front.array(as_numpy(x))):
        for ours, theirs in zip(call(wrap), expected, strict=True):
            assert_same_bits(ours, theirs)


def test_a_numpy_value_with_a_gradient():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    assert torch.autograd.grad(xk.addcmul(x, x, x, value=np.float32(2)).sum(), x)[0].tolist() == [5, 5]


def test_a_tensor_value_is_read_at_every_call(monkeypatch):
    monkeypatch.setenv("XKERN_BACKEND", "triton")
    x = torch.ones(1, device=DEVICE)
    assert [xk.addcmul(x, x, x, value=torch.tensor(n, device=DEVICE)).item() for n in (1.0, 2.0, 3.0, 4.0)] == [
        2,
        3,
        4,
        5,
    ]


def test_a_scalar_that_needs_a_gradient_raises():
    with pytest.raises(NotImplementedError, match="value needs a gradient"):
        xk.addcmul(*[torch.ones(1)] * 3, value=torch.tensor(1.0, requires_grad=True))
    for transform in (jax.grad, jax.jit):
        with pytest.raises(TypeError, match="value is a traced value"):
            transform(lambda value: xkern.jax.addcmul(X, X, X, value=value).sum())(1.0)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_unsigned_segment_ids(front, backend, dtype):
    ids = (np.arange(12)[None] // 5 * 100).astype(dtype)
    out = front("attention", *QKV, segment_ids=ids, backend=backend)
    assert_attention([out], *QKV, visibility(out.shape, 12, segment_ids=ids))


def test_segment_ids_past_int32(front):
    ids = np.array([[7] * 6 + [2**31 + 7] * 6], np.uint32)
    out = front("attention", *QKV, segment_ids=ids)
    if front is JAX:  # without 64-bit types it cannot hold them, and says so where it can
        assert np.isnan(out[:, 6:]).all()
        assert_same_bits(out[:, :6], front("attention", *QKV, segment_ids=(ids > 7).astype(np.int32))[:, :6])
        with pytest.raises(ValueError, match="a segment id or position is 4294967303"):
            xkern.jax.attention(*QKV, segment_ids=ids.astype(np.int64) * 2 - 7)
    else:
        assert_attention([out], *QKV, visibility(out.shape, 12, segment_ids=ids))


def test_the_observer_takes_integer_masks_and_either_name(front, request):
    request.addfinalizer(DensityObserver.disable)
    request.addfinalizer(DensityObserver.complete_reset)
    DensityObserver.complete_reset()
    DensityObserver.enable()
    DensityObserver.set_mode(mode="offload")
    mask, density = front.array(MASK.astype(np.int32) * 256), np.tril(MASK).sum() / 12
    assert DensityObserver.record(np.int64(0), mask, np.True_) == density
    front.api.observe_density(1, mask)
    assert DensityObserver.get_per_layer_density() == {0: density, 1: density}
    assert DensityObserver.get_summary()["mode"] == "offload"


def test_the_drop_ins_take_tensors_for_numbers():
    qkv, bounds, number = [to_torch(x[0]) for x in QKV], to_torch(BOUNDS), lambda x: torch.tensor(x, device=DEVICE)
    ours = xk.ring_flash_attn_varlen_func(*qkv, bounds, number(7), window_size=(number(3), number(0)))
    assert torch.equal(ours, xk.ring_flash_attn_varlen_func(*qkv, bounds, 7, window_size=(3, 0)))
    weight = xk.RingAttnWeight()
    assert torch.equal(weight.apply(*qkv, number(5), bounds), weight.apply(*qkv, 5, [0, 5, 12]))


def _forget_flash_attn():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "flash_attn"}


@pytest.fixture
def flash_attn_anew():
    real = _forget_flash_attn()
    yield
    _forget_flash_attn()
    sys.modules.update(real)


@pytest.mark.usefixtures("flash_attn_anew")
@pytest.mark.parametrize("broken", ["namespace", "import"])
def test_flash_is_pytorchs_own_unless_version_2_imports(broken, monkeypatch, tmp_path):
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (tmp_path / "flash_attn" / "cute" / "__init__.py").touch()  # hides an installed FlashAttention-4
    if broken == "import":
        (tmp_path / "flash_attn" / "__init__.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(vendors.KERNELS, "flash", vendors._flash.__wrapped__)
    assert isinstance(vendors.KERNELS["flash"](), vendors.BuiltinFlash)
    if DEVICE == "cuda":
        qkv = make_qkv(RNG, "float16", 20)
        out = xk.attention(*map(to_torch, qkv), backend="flash")
        assert_attention([to_numpy(out)], *qkv, visibility(out.shape, 20))


@pytest.mark.usefixtures("flash_attn_anew")
@pytest.mark.parametrize(
    ("source", "is_version_4"),
    [
        ("def _flash_attn_fwd(q, k, v, return_lse=False): ...", True),
        ("def _flash_attn_fwd(q, k, v, m_block_size=128): ...", False),
        ("raise AttributeError('another cutlass')", False),
    ],
)
def test_the_draft_in_flash_attn_2_8_is_not_version_4(source, is_version_4, monkeypatch, tmp_path):
    (folder := tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "interface.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    assert isinstance(vendors._flash.__wrapped__(), vendors.Flash4) == is_version_4


def test_deterministic_on_a_gpu_that_triton_does_not_serve(monkeypatch):
    monkeypatch.setattr(torch_api._runtime.framework, "device_target", lambda _: Target(True, 75, "too old"))
    out = xk.ring_flash_attn_func(*map(to_torch, QKV), deterministic=True)
    assert_attention([to_numpy(out)], *QKV, visibility(out.shape, 12))


def test_auto_honours_pytorchs_switch_for_cudnn_in_both_passes(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch_api._runtime.framework, "device_target", lambda _: Target(True, 90))
    kinds = [type(x, (PortableBackend,), {"name": x, "framework_kernel": x == "cudnn"}) for x in ("cudnn", "triton")]
    monkeypatch.setattr(table, "TABLE", [(kind, lambda *_: True) for kind in kinds])
    monkeypatch.setattr("xkern.backends.log_choice", chosen.append)
    q = torch.ones(1, 4, 1, 128, dtype=torch.bfloat16, requires_grad=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        without = xk.attention(q, q, q)
    without.sum().backward()
    xk.attention(q, q, q).sum().backward()
    assert chosen == ["triton", "triton", "cudnn", "cudnn"]
