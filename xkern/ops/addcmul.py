"""`input + value * tensor1 * tensor2`, with broadcasting. `dtype` is the framework's promoted type."""

from collections.abc import Sequence
from typing import Any

from xkern import validate
from xkern.backends import check_backend, choose
from xkern.framework import Array, Framework
from xkern.launch.plan import ITEM_SIZE, Bound, Launch, Run, dense_spec
from xkern.ops.addcmul_plans import backward_axes, plan_backward, plan_forward

NAMES = ("input", "tensor1", "tensor2")


def check(fw: Framework, operands: Sequence[Array], value: Any, backend: str | None) -> None:
    for name, x in zip(NAMES, operands, strict=True):
        validate.array(fw, name, x, beside=operands[0])
    broadcast_shape(operands)
    if not isinstance(value, complex):
        validate.real("value", value, finite=False)
    check_backend(backend)


def check_value(value: Any, dtype: str) -> None:
    if dtype == "bool":
        raise TypeError("input, tensor1 and tensor2 have dtype bool; one must be a number type")
    if isinstance(value, complex) and "complex" not in dtype:
        raise validate.invalid("value", value, f"real for {dtype} operands")
    validate.fits("value", value, dtype)


def broadcast_shape(operands: Sequence[Array]) -> tuple[int, ...]:
    if operands[0].shape == operands[1].shape == operands[2].shape:
        return tuple(operands[0].shape)
    shape: list[int] = []
    for name, x in zip(NAMES, operands, strict=True):
        so_far = tuple(shape)
        shape = [1] * (x.ndim - len(shape)) + shape
        for axis in range(-x.ndim, 0):
            if shape[axis] == 1:
                shape[axis] = x.shape[axis]
            elif x.shape[axis] != 1 and x.shape[axis] != shape[axis]:
                raise validate.wrong_shape(name, x, f"broadcastable with {so_far}")
    return tuple(shape)


def _uses_triton(fw: Framework, operands: Sequence[Array], backend: str | None) -> bool:
    floats = all(fw.dtype(x) in ITEM_SIZE for x in operands)
    obstacle = None if floats else "it takes float16, bfloat16, float32 and float64 operands only"
    return choose(backend, fw.target(operands[0]), obstacle) == "triton"


def plan(fw: Framework, operands: Sequence[Array], value: Any, backend: str | None, out: Array) -> Launch | None:
    """The Triton launch that writes to `out`, or None where the portable path serves."""
    a, b, c = map(fw.describe, operands)
    return plan_forward(a, b, c, fw.describe(out), value) if _uses_triton(fw, operands, backend) else None


def bind(fw: Framework, example: Sequence[Array], value: Any, dtype: str, backend: str | None) -> Bound:
    """`value` may change with each call, as an optimizer's step size does."""
    uses_triton = _uses_triton(fw, example, backend)

    def plan(*operands: Array, value: Any = value) -> Run:
        result = dense_spec(broadcast_shape(operands), dtype)
        check_value(value, dtype)
        if not uses_triton:
            return lambda *operands: _portable(fw, operands, value, dtype)
        a, b, c = map(fw.describe, operands)
        launch = fw.launcher(plan_forward(a, b, c, result, value))
        return lambda *operands: launch(operands)[0]

    return plan


def forward(fw: Framework, operands: Sequence[Array], value: Any, dtype: str, backend: str | None) -> Array:
    return bind(fw, operands, value, dtype, backend)(*operands)(*operands)


def _portable(fw: Framework, operands: Sequence[Array], value: Any, dtype: str) -> Array:
    rank = max(x.ndim for x in operands)
    a, b, c = (_with_axes(fw.cast(x, _working_dtype(dtype)), rank) for x in operands)
    if "int" in dtype:
        return fw.dense(a - b * -int(value) * c if value < 0 and "uint" in dtype else a + b * int(value) * c)
    return fw.dense(fw.cast(a + b * value * c, dtype))


def _with_axes(x: Array, rank: int) -> Array:
    """JAX can be told to refuse operands of unequal rank."""
    return x[(None,) * (rank - x.ndim)]


def _working_dtype(dtype: str) -> str:
    return "float32" if dtype in validate.FLOATS else dtype


def backward(
    fw: Framework, grad: Array, operands: Sequence[Array], value: Any, wanted: Sequence[bool], backend: str | None
) -> list[Array | None]:
    """The wanted gradients. Those of broadcast operands are summed in fp32 and rounded once."""
    if _uses_triton(fw, operands, backend) and 0 not in grad.shape:
        a, b, c = arrays = [fw.describe(x) for x in operands]
        launch = plan_backward(a, b, c, fw.describe(grad), value, tuple(wanted))
        terms = fw.launch(launch, [operands[1], operands[2], grad])
        axes = backward_axes(arrays, fw.describe(grad))[::-1]
        summed = [tuple(n for n, axis in enumerate(axes) if axis.strides[4 + operand] == 0) for operand in range(3)]
    else:
        working = _working_dtype(fw.dtype(grad))
        wide = fw.cast(grad, working)
        factors = [
            1,
            *(
                _with_axes(fw.cast(x, working), grad.ndim) * value if want else 0
                for x, want in zip(operands[:0:-1], wanted[1:], strict=True)
            ),
        ]
        terms = [wide * factor if want else None for factor, want in zip(factors, wanted, strict=True)]
        padded = [(1,) * (grad.ndim - x.ndim) + tuple(x.shape) for x in operands]
        summed = [tuple(n for n, size in enumerate(shape) if size != grad.shape[n]) for shape in padded]
    return [
        None
        if term is None
        else fw.dense(fw.cast(fw.xp.sum(term, axis=over) if over else term, fw.dtype(x))).reshape(x.shape)
        for term, over, x in zip(terms, summed, operands, strict=True)
    ]
