"""An eager PyTorch call is bound once for all lengths. It must give what a call that is not bound gives."""

import contextlib
import gc
import os
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

import torch_api._runtime.framework
import xkern.torch as xk
from benchmarks.one_rank import EchoCommunicator, as_torch_groups
from tests import pools
from tests.attention.problems import H100
from tests.launches import instead
from tests.machine import DEVICE, GPU
from torch_api._runtime import binding
from xkern import validate
from xkern.attention import local
from xkern.launch.plan import RECENT
from xkern.parallel.swap import Swap

FLOAT, LSE, IDS = torch.bfloat16, torch.float32, torch.int32
# Each takes a length, and gives the function and the shape and dtype of its tensors.
CALLS = {
    "addcmul": lambda n: (lambda *x: xk.addcmul(*x, value=n), [((n, 8), FLOAT), ((8,), FLOAT), ((n, 1), FLOAT)]),
    "lse_merge": lambda n: (xk.lse_merge, [((1, n, 2, 8), FLOAT), ((1, 2, n), LSE)] * 2),
    "lse_merge_many": lambda n: (xk.lse_merge_many, [((2, 1, n, 2, 8), FLOAT), ((2, 1, 2, n), LSE)]),
    "mean_pool": lambda n: (
        lambda x: xk.mean_pool(x, torch.tensor([0, n], device=x.device), n, kernel_size=2, stride=1),
        [((n, 2, 4), FLOAT)],
    ),
    "quantize": lambda n: (lambda x: xk.dequantize(*xk.quantize(x, "int4"), "int4"), [((n, 32), FLOAT)]),
    "all_reduce": lambda n: (lambda x: xk.all_reduce(x, "int4"), [((n, 8), FLOAT)]),
    "attention": lambda n: (
        lambda *x: xk.attention(*x, causal=True, return_lse=True),
        [((2, 3, 2, 16), FLOAT), *[((2, n, 1, 16), FLOAT)] * 2],
    ),
    "ring_attention": lambda n: (
        lambda q, k, ids: xk.ring_attention(q, k, k, segment_ids=ids, seq_len=n - 1),
        [*[((1, n, 1, 16), FLOAT)] * 2, ((1, n), IDS)],
    ),
    "cached_attention": lambda n: (
        lambda q, k, *positions: xk.cached_attention(q, k, k, *positions),
        [((1, 1, 2, 16), FLOAT), ((1, n, 1, 16), FLOAT), ((1, 1), IDS), ((1, n), IDS)],
    ),
}
CHANGES = {
    "none": lambda x: x,
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
    "wider rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "negated": lambda x: x._neg_view() if x.is_floating_point() else x,
    "dtype": lambda x: x.half() if x.is_floating_point() else x.long(),
    "device": lambda x: x.to("cpu" if GPU else "meta"),
    "shorter": lambda x: x[..., 1:] if x.ndim < 4 else x[:, 1:],
    "another axis": lambda x: x[None],
}


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.setenv("XKERN_BACKEND", "triton")


def unbound():
    return mock.patch.object(binding, "is_traced", lambda: True)


def tensors(forms, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(shape, generator=generator) for shape, _ in forms]
    return [(x.abs() if dtype == IDS else x).to(DEVICE, dtype) for x, (_, dtype) in zip(values, forms, strict=True)]


def outcome(function, arguments):
    try:
        result = function(*arguments)
    except (TypeError, ValueError) as error:
        return repr(error)
    results = result if isinstance(result, tuple) else [result]
    return [(x.shape, x.dtype, x.stride(), x.is_meta or x.tolist()) for x in results]


@pytest.mark.parametrize("name", CALLS)
@given(seed=st.integers(0, 2**16))
def test_a_bound_call_and_a_fresh_one_agree_and_raise_alike(name, seed):
    """The examples share their bindings, so each meets those of other sizes, strides, dtypes and devices."""
    rng = np.random.default_rng(seed)
    function, forms = CALLS[name](int(rng.integers(4, 7)))
    plain, changed = tensors(forms, seed), tensors(forms, seed + 1)
    change, place = [*CHANGES.values()][rng.integers(len(CHANGES))], rng.integers(len(forms) + 1)
    changed = [change(x) if place in (n, len(forms)) else x for n, x in enumerate(changed)]
    function(*plain)
    ours = outcome(function, changed)
    with unbound():
        assert ours == outcome(function, changed)


@pytest.mark.parametrize("name", CALLS)
def test_a_new_length_checks_no_dtype_again_and_no_tensor_is_kept(name):
    function, forms = CALLS[name](5)
    function(*(first := tensors(forms)))
    alive, first = [weakref.ref(x) for x in first], None
    assert not any(x() is not None for x in alive)
    function, forms = CALLS[name](6)
    with mock.patch.object(validate, "array", wraps=validate.array) as check:
        function(*tensors(forms))
    assert check.called == (name == "mean_pool" and not GPU)  # on a CPU, each call checks the bounds


@contextlib.contextmanager
def only_planned():
    """Gives the launches on an H100, which compute nothing."""
    launches = []

    def note(plan, inputs):
        # Neither the order of the heads nor the stride of a batch of one changes a result.
        idle = dict.fromkeys(["swizzle", *["k_b", "v_b"] * (inputs[0] is not None and len(inputs[0]) == 1)])
        launches.append((plan.kernel, plan.programs, plan.arguments | idle, plan.outputs))
        return [x and torch.empty(x.shape, dtype=getattr(torch, x.dtype)) for x in plan.outputs]

    with mock.patch.multiple(torch_api._runtime.framework, launcher=instead(note), device_target=lambda _: H100):
        yield launches


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "dtype", "first", "options", "most_plans"),
    [
        (1, 1, 8, FLOAT, 440, {}, 7),
        (3, 9, 8, torch.float32, 500, {"causal": True, "softcap": 5.0}, 11),
        (2, 64, 2, FLOAT, 30, {"causal": True}, 38),
        (1, 5, 2, FLOAT, 1, {"window": (-1, 2)}, 10),
        (1, 1, 2, FLOAT, 600, {"window": (550, 0)}, 150),
        (1, 256, 32, FLOAT, 3960, {}, 82),  # it passes on to Gluon
        (1, 1, 2, torch.float16, 2**16 - 70, {}, 7),
    ],
)
def test_a_growing_cache_launches_what_fresh_calls_do(
    monkeypatch, batch, queries, heads, dtype, first, options, most_plans
):
    monkeypatch.delenv("XKERN_BACKEND")
    q, seen = torch.empty(batch, queries, heads, 64, dtype=dtype), []
    caches = [torch.empty(batch, 2, first + n, 64, dtype=dtype).transpose(1, 2) for n in range(150)]
    for before_each in (tuple, binding.forget_all):
        with only_planned() as launches, mock.patch.object(local, "_select", wraps=local._select) as select:
            for k in caches:
                before_each()
                xk.attention(q, k, k, **options)
        seen.append((launches, select.call_count))
    assert seen[0][0] == seen[1][0] and seen[0][1] <= most_plans


@pytest.mark.parametrize("keys", [40, 520])
def test_a_growing_cache_gives_the_same_bits(keys):
    q, k, v = tensors([((2, 2, 2, 16), FLOAT), *[((2, keys + 2, 2, 16), FLOAT)] * 2])
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))  # as transformers' caches are
    xk.attention(q, k[:, :keys].clone(), v[:, :keys].clone(), causal=True)
    with mock.patch.object(local, "_select", None):
        grown = xk.attention(q, k, v, causal=True)
    with pytest.raises(ValueError, match="v has shape"):
        xk.attention(q, k[:, 1:], v, causal=True)
    binding.forget_all()
    assert torch.equal(grown, xk.attention(q, k, v, causal=True))


def test_no_cache_grows_with_the_number_of_lengths():
    def most_blocks(lengths):
        most = 0
        for n in lengths:
            x = torch.empty(1, 2 * n, 2, 64, dtype=FLOAT, requires_grad=True)
            for strategy in ("ring", "ulysses"):
                out = xk.parallel_attention(x, x, x, group=group, strategy=strategy, causal=True, seq_len=4 * n - 1)
                out.backward(out.detach())
            for function, forms in (make(n) for make in CALLS.values()):
                function(*(torch.empty(shape, dtype=dtype) for shape, dtype in forms))
            launches.clear()
            most = max(most, sys.getallocatedblocks())
        return most

    group = EchoCommunicator(1, 2)
    with only_planned() as launches, as_torch_groups():
        gc.collect()
        start, early = sys.getallocatedblocks(), most_blocks(range(4, 4 + 3 * RECENT))
        assert most_blocks(range(200, 200 + 6 * RECENT)) - start < 1.25 * (early - start)


COLLECTIVES = {
    "ring": lambda q, k, v, **call: xk.ring_attention(q, k, v, **call),
    "causal ring": lambda q, k, v, **call: xk.ring_attention(q, k, v, causal=True, layout="striped", **call),
    "joint ring": lambda q, k, v, **call: xk.ring_attention(q, k, v, joint_len=4, **call),
    "ring in 8 bits": lambda q, k, v, **call: xk.parallel_attention(q, k, v, strategy="ring", wire="int8", **call),
    "ulysses": lambda q, k, v, **call: xk.parallel_attention(q, k, v, strategy="ulysses", wire="int8", **call),
    "all_gather": lambda q, k, v, **call: xk.parallel_attention(q, k, v, strategy="all_gather", **call),
    "reduce_scatter": lambda q, _k, _v, **call: xk.reduce_scatter(q[0], **call),
    "all_reduce": lambda q, _k, _v, **call: xk.all_reduce(q, "int4", **call),
}


def _repeated_on_ranks(rank, size, name):
    def call(seed):
        qkv = tensors([((1, 12, 2, 32), FLOAT)] * 3, seed * size + rank)
        return COLLECTIVES[name](*qkv, group=pools.GROUPS[size], backend="triton")

    first, second = call(0), call(1)
    binding.forget_all()
    return torch.equal(second, call(1)) and not torch.equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_bound_call_sends_its_own_tensors(torch_ranks, name):
    assert all(torch_ranks.run(3, _repeated_on_ranks, name))


def _swapped_twice(rank, size, batch, options):
    def call(seed):
        qkv = tensors([((batch, 12, heads, 16), FLOAT) for heads in (4, 2, 2)], seed * size + rank)
        return xk.parallel_attention(*qkv, group=pools.GROUPS[size], **{"strategy": "ulysses"} | options)

    call(0)
    with mock.patch.object(Swap, "pack_for_heads", None):
        second = call(1)
    binding.forget_all()
    return torch.equal(second, call(1))


@pytest.mark.parametrize(
    ("size", "batch", "options"),
    [
        (2, 1, {}),
        (3, 1, {"joint_len": 4, "seq_len": 21}),
        (2, 2, {"causal": True, "layout": "zigzag"}),
        (4, 1, {"strategy": "hybrid", "ulysses_size": 2, "causal": True}),
    ],
)
def test_the_short_way_through_ulysses_gives_the_bits_of_the_first_call(torch_ranks, size, batch, options):
    assert all(torch_ranks.run(size, _swapped_twice, batch, options))


def _gradients_for_other_layouts(rank, size, strategy):
    def gradients(seed, change):
        *qkv, grad = tensors([((1, 4, 2, 16), FLOAT)] * 4, seed * size + rank)
        qkv = [x.requires_grad_() for x in qkv]
        options = {"group": pools.GROUPS[size], "causal": True, "layout": "zigzag", "backend": "triton"}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: change(x) if x.numel() else x):
            out = xk.parallel_attention(*qkv, strategy=strategy, **options)
        return torch.stack(torch.autograd.grad(out, qkv, change(grad)))

    gradients(0, CHANGES["none"])
    return torch.equal(gradients(1, CHANGES["wider rows"]), gradients(1, CHANGES["none"]))


@pytest.mark.parametrize(("size", "strategy"), [(1, "ring"), (2, "ring"), (2, "ulysses"), (2, "all_gather")])
def test_the_backward_pass_takes_saved_tensors_and_gradients_in_any_layout(torch_ranks, size, strategy):
    assert all(torch_ranks.run(size, _gradients_for_other_layouts, strategy))


def test_a_tensor_that_has_outlived_torch_func_keeps_its_gradient():
    (q,), escaped = tensors([((1, 4, 1, 16), torch.float32)]), []
    torch.func.grad(lambda x: escaped.append(x * 1) or x.sum())(q.requires_grad_())
    ours, plain = (torch.autograd.grad(xk.attention(x, q, q).sum(), q)[0] for x in (escaped[0], q * 1))
    torch.testing.assert_close(ours, plain)


def numbers(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def test_arguments_by_name_in_any_order():
    x, y, z = numbers(1, 2), numbers(3, 4), numbers(5, 6)
    results = xk.addcmul(x, x, x), xk.addcmul(x, y, z), xk.addcmul(tensor2=x, tensor1=x, input=y)
    assert [x.tolist() for x in results] == [[2, 6], [16, 26], [4, 8]]
    with pytest.raises(TypeError, match=r"addcmul\(\) got an unexpected keyword argument 'alpha'"):
        xk.addcmul(x, y, z, alpha=1)


def test_a_destination_is_written_and_a_scalar_tensor_is_read_every_time():
    x, q = numbers(1, 2), torch.eye(2, device=DEVICE).view(1, 2, 1, 2)
    for out, value in ((numbers(0, 0), torch.tensor(n)) for n in range(3)):
        assert xk.addcmul(x, x, x, out=out) is out and out.tolist() == [2, 6]
        assert torch.equal(xk.addcmul(x, x, x, value=value), x + value * x * x)
        assert torch.equal(xk.attention(q, q, q, scale=value), xk.attention(q, q, q, scale=float(value)))


@pytest.mark.gpu
def test_a_profilers_hook_sees_a_bound_call():
    x, seen = numbers(1, 2), []
    xk.addcmul(x, x, x)
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    result = xk.addcmul(x, x, x)
    triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert [launch.get()["name"] for launch in seen] == ["flat"] and result.tolist() == [2, 6]


def test_checks_and_switches_still_apply():
    q = torch.ones(1, 4, 1, 32, device=DEVICE)
    xk.attention(q, q, q, causal=True), xk.attention(q, q, q, window=(1, 0))
    for wrong in ({"causal": 1}, {"window": (1.0, 0)}, {"window": (True, 0)}):
        with pytest.raises(TypeError, match=next(iter(wrong))):
            xk.attention(q, q, q, **wrong)
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast(DEVICE, dtype):
            assert xk.attention(q, q, q, causal=True).dtype == dtype
    assert xk.attention(q.requires_grad_(), q, q, causal=True).requires_grad
    with torch.no_grad():
        assert not xk.attention(q, q, q, causal=True).requires_grad
    with mock.patch.dict(os.environ, XKERN_BACKEND="cudnn"), pytest.raises(ValueError, match="cudnn"):
        xk.attention(*[q.detach()] * 3, causal=True)
