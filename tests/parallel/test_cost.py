"""What "auto" chooses, and the memory that its choice really takes."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.one_rank import EchoCommunicator
from torch_api._runtime.framework import TorchFramework
from xkern.attention.block import ResultAndGrad
from xkern.attention.spec import Operands, Spec
from xkern.framework import Framework, Target
from xkern.parallel import attention, cost


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


class Allocating(TorchFramework):
    """An H100 whose kernels only allocate."""

    launcher = Framework.launcher

    def target(self, _):
        return Target(True, 90, multiprocessors=132)

    def launch(self, plan, inputs, _into=None):
        def output(x):
            if x.reuses is not None:  # an earlier sum in fp32
                return next(y for y in inputs if y is not None and (y.shape, y.dtype) == (x.shape, torch.float32))
            return empty(*x.shape, dtype=getattr(torch, x.dtype))

        return [x and output(x) for x in plan.outputs]


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.bytes = max(self.bytes, sum(self.sizes.values()))
        return result


def problem(length, heads, kv_heads, documents=False, batch=1):
    ids = empty(batch, length, dtype=torch.int32) if documents else None
    return Operands(*(empty(batch, length, count, 128) for count in (heads, kv_heads, kv_heads)), ids, ids)


def peak(operands, ranks, backward, **options):
    q, call = operands.q, (Allocating(), EchoCommunicator(1, ranks), operands, Spec(backend="gluon", **options))
    result = ResultAndGrad(q, empty(len(q), q.shape[2], q.shape[1], dtype=torch.float32), q, None)
    with Peak() as most:
        attention.backward(*call, result) if backward else attention.forward(*call)
    return most.bytes


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    operands = problem(pick(256, 2048, 16384), *pick((40, 40), (28, 4), (7, 1), (32, 8)), pick(False, True), pick(1, 2))
    options = pick({}, {"joint_len": 128}, {"causal": True}, {"causal": True, "left": 1024})
    options |= {"layout": pick("contiguous", "zigzag", "striped"), "wire": pick(None, None, "int8")}
    return operands, pick(2, 3, 4, 6, 8, 16), pick(False, True), options


def test_auto_stays_within_twice_the_memory_of_the_ring():
    ratios = []
    for *case, options in map(random_case, range(40)):
        ratios.append(peak(*case, strategy="auto", **options) / peak(*case, **options))
    assert max(ratios) <= 2 and sum(x != 1 for x in ratios) > 15


@pytest.mark.parametrize(
    ("sizes", "ranks", "options", "expected"),
    [
        ((1024, 24, 24), 8, {}, ("ulysses", 8)),
        ((9450, 40, 40), 8, {}, ("ulysses", 8)),
        ((8192, 32, 8), 8, {"causal": True}, ("ulysses", 8)),
        ((8192, 32, 8, True), 8, {"causal": True, "layout": "zigzag"}, ("ulysses", 8)),
        ((32768, 9, 9), 8, {}, ("ring", 1)),
        ((32768, 32, 8), 8, {"causal": True, "left": 1024}, ("ring", 1)),
        ((2048, 40, 40), 32, {}, ("hybrid", 8)),
        ((2**19, 32, 8, True), 8, {"causal": True, "layout": "zigzag"}, ("hybrid", 4)),  # Ulysses would take 19 GiB
        ((2048, 40, 40), 32, {"ulysses_size": 4}, ("hybrid", 4)),
    ],
)
def test_choices(sizes, ranks, options, expected):
    work = cost.work_of(Allocating(), problem(*sizes), Spec(strategy="auto", **options), ranks, False)
    assert cost.choose(work) == expected
