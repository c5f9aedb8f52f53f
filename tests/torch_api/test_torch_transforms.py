import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_api._runtime.framework
import xkern.torch as xk
from tests.fronts import JAX, TORCH, to_numpy, to_torch
from tests.launches import instead
from tests.machine import DEVICE, GPU
from tests.op_table import DIFFERENTIABLE, OPS, is_float
from tests.oracles import assert_same_bits, normal
from xkern.framework import Target
from xkern.launch.signature import arguments_of, scalar_dtype

every_op = pytest.mark.parametrize("name", OPS)


def problem(name, rng, length=96):
    function, make = OPS[name]
    arguments = [to_torch(x).requires_grad_(is_float(x) and name in DIFFERENTIABLE) for x in make(rng, length)]
    return functools.partial(function, xk), arguments


def both_ways(function, arguments):
    out, leaves = function(*arguments), [x for x in arguments if x.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, leaves, out.detach()) if leaves else ())]


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert_same_bits(to_numpy(a), to_numpy(b))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if func.namespace == "xkern":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@every_op
def test_opcheck(rng, name):
    with Recorder() as recorder:
        both_ways(*problem(name, rng))
    assert recorder.calls
    for op, arguments in recorder.calls:
        if "backward" in op.name() or "gradients" in op.name():
            arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


@every_op
def test_one_compiled_graph_serves_every_length(rng, name):
    torch.compiler.reset()
    function, _ = problem(name, rng)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="inductor" if GPU else "aot_eager")
    for length, stance in ((96, "default"), (113, "fail_on_recompile")):
        _, arguments = problem(name, rng, length)
        with torch.compiler.set_stance(stance):
            assert_same(both_ways(compiled, arguments), both_ways(function, arguments))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_checkpointing_and_autocast(rng, name):
    function, arguments = problem(name, rng)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = both_ways(functools.partial(checkpoint, function, use_reentrant=False), arguments)
    assert_same(actual, both_ways(function, arguments))


def test_autocast_lowers_attention(rng):
    q = to_torch(normal(rng, (1, 9, 2, 32)))
    with torch.autocast(DEVICE, torch.bfloat16):
        out = xk.attention(q, q, q)
    assert_same([out], [xk.attention(*[q.bfloat16()] * 3)])


def test_forward_mode_raises():
    x = torch.ones(3, device=DEVICE)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="reverse-mode"):
        xk.addcmul(torch.autograd.forward_ad.make_dual(x, x), x, x)


@pytest.mark.gpu
@every_op
def test_cuda_graphs(rng, name):
    """Capture also fails if the host waits for the GPU."""
    function, arguments = problem(name, rng)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        both_ways(function, arguments)
    with torch.cuda.graph(graph, stream=stream):
        captured = both_ways(function, arguments)
    _, fresh = problem(name, rng)
    for old, new in zip(arguments, fresh, strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    assert_same(captured, both_ways(function, fresh))


@every_op
def test_frameworks_agree_bit_for_bit(rng, name, monkeypatch):
    monkeypatch.setenv("XKERN_BACKEND", "triton")
    function, make = OPS[name]
    arguments = make(rng, 96)
    assert_same_bits(*(to_numpy(function(f.api, *map(f.array, arguments))) for f in (TORCH, JAX)))


@every_op
def test_twenty_lengths_compile_each_kernel_three_times_at_most(rng, name, monkeypatch):
    variants = {}

    def note(plan, inputs):
        given = arguments_of(plan)
        key = repr((given.constants, list(map(scalar_dtype, given.scalars)), plan.warps, plan.stages))
        variants.setdefault(plan.kernel, set()).add(key)
        first = next(x for x in inputs if x is not None)
        return [spec and first.new_zeros(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in plan.outputs]

    monkeypatch.setenv("XKERN_BACKEND", "triton")
    monkeypatch.setattr(torch_api._runtime.framework, "launcher", instead(note))
    for length in np.geomspace(96, 3000, 20).astype(int).tolist():
        both_ways(*problem(name, rng, length))
    assert variants and max(map(len, variants.values())) <= 3


@pytest.mark.parametrize("causal", [False, True])
def test_all_lengths_share_hoppers_three_forward_tiles(monkeypatch, causal):
    configs = set()

    def note(plan, _inputs):
        configs.add(plan.arguments["cfg"])
        return [torch.empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in plan.outputs]

    monkeypatch.setattr(torch_api._runtime.framework, "launcher", instead(note))
    monkeypatch.setattr(torch_api._runtime.framework, "device_target", lambda _: Target(True, 90))
    for length in np.geomspace(96, 40000, 20).astype(int).tolist():
        xk.attention(*[torch.empty(1, length, 16, 128, dtype=torch.bfloat16)] * 3, causal=causal, backend="triton")
    assert len(configs) == 3


FAR_ROWS = {
    "addcmul": lambda x: xk.addcmul(x, x, x),
    "mean_pool": lambda x: xk.mean_pool(x, torch.tensor([0, 3], device=DEVICE), 3, kernel_size=2, stride=1),
    "nosa_mean_pooling": lambda x: xk.nosa_mean_pooling(x, torch.tensor([0, 3], device=DEVICE), 3, 2, 1),
    "lse_merge": lambda x: xk.lse_merge(*(x[:, None], x[None, :, 0].float()) * 2)[0],
    "attention": lambda x: xk.attention(*[x[None, :, None]] * 3, causal=True),
    "attention by batch": lambda x: xk.attention(*[x.view(3, 2, 1, 16)] * 3),
    "quantize": lambda x: xk.quantize(x, "int4")[0],
    "estimate_block_mask": lambda x: xk.estimate_block_mask(*[x[None, :, None]] * 2),
}


def test_a_row_stride_of_two_to_the_thirty(rng, monkeypatch):
    monkeypatch.setenv("XKERN_BACKEND", "triton")
    dense = to_torch(normal(rng, (3, 32), "bfloat16")).requires_grad_()
    far = torch.empty_strided((3, 32), (2**30, 1), dtype=dense.dtype, device=DEVICE).copy_(dense.detach())
    for name, function in FAR_ROWS.items():
        wanted = name not in ("quantize", "estimate_block_mask")
        assert_same(*(both_ways(function, [x.requires_grad_(wanted)]) for x in (far, dense)))
