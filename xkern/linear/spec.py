"""The arguments of the recurrences and of the convolution, and their checks."""

from typing import NamedTuple

from xkern import backends, validate
from xkern.framework import Array, Framework

LARGEST_HEAD = 256
LAYOUTS = ("contiguous", "zigzag")
RESET = -128.0  # a log decay whose exponential is 0 in fp32, and that no sum over a chunk makes infinite
NORM_EPSILON = 1e-6

Gradients = dict[str, Array]  # by the operand's name


class Options(NamedTuple):
    """Each op reads those that its function has."""

    return_state: bool
    backend: str | None
    layout: str = "contiguous"
    seq_len: int | None = None
    scale: float | None = None
    normalize_qk: bool = False
    activation: str | None = None


class Recurrence(NamedTuple):
    """With `beta` it is the delta rule."""

    q: Array
    k: Array
    v: Array
    g: Array | None
    beta: Array | None
    initial_state: Array | None
    segment_ids: Array | None

    @property
    def backends(self) -> tuple[str, ...]:
        return backends.WITH_GLUON

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(self.v.shape)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.q.shape[0], self.v.shape[2], self.q.shape[3], self.v.shape[3]

    def check(self, fw: Framework, options: Options, world_size: int) -> None:
        q, v = self.q, self.v
        validate.array(fw, "q", q, validate.FLOATS)
        if q.ndim != 4 or not 1 <= q.shape[3] <= LARGEST_HEAD:
            raise validate.wrong_shape("q", q, f"[B, S, Hk, K] with K from 1 to {LARGEST_HEAD}")
        validate.array(fw, "k", self.k, (fw.dtype(q),), shape=q.shape, beside=q)
        validate.array(fw, "v", v, (fw.dtype(q),), beside=q)
        batch, size, key_heads, dim = q.shape
        fits = v.ndim == 4 and tuple(v.shape[:2]) == (batch, size) and 1 <= v.shape[3] <= LARGEST_HEAD
        if not fits or (v.shape[2] % key_heads if key_heads else v.shape[2]):
            must = f"[{batch}, {size}, H, V] with H a multiple of {key_heads}, and V from 1 to {LARGEST_HEAD}"
            raise validate.wrong_shape("v", v, must)
        if self.beta is not None:
            validate.array(fw, "beta", self.beta, validate.FLOATS, shape=v.shape[:3], beside=q)
        if self.g is not None:
            validate.array(fw, "g", self.g, validate.FLOATS, beside=q)
            by_channel = self.beta is not None and self.g.ndim == 4
            validate.has_shape("g", self.g, (*v.shape[:3], dim) if by_channel else v.shape[:3])
        if self.initial_state is not None:
            validate.array(fw, "initial_state", self.initial_state, ("float32",), shape=self.state_shape, beside=q)
        if options.scale is not None:
            validate.real("scale", options.scale)
            validate.fits("scale", options.scale, "float32")
        validate.flag("normalize_qk", options.normalize_qk)
        backends.check_backend(options.backend, self.backends)
        _check_common(fw, "q", q, self.segment_ids, options, world_size)


class Convolution(NamedTuple):
    x: Array
    weight: Array
    bias: Array | None
    initial_state: Array | None
    segment_ids: Array | None

    @property
    def backends(self) -> tuple[str, ...]:
        return backends.KERNEL_BACKENDS

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.x.shape[0], self.weight.shape[1] - 1, self.x.shape[2]

    def check(self, fw: Framework, options: Options, world_size: int) -> None:
        x, weight = self.x, self.weight
        validate.array(fw, "x", x, validate.FLOATS)
        validate.axes("x", x, "B", "S", "C")
        validate.array(fw, "weight", weight, validate.FLOATS, beside=x)
        if weight.ndim != 2 or weight.shape[0] != x.shape[2] or weight.shape[1] < 1:
            raise validate.wrong_shape("weight", weight, f"[{x.shape[2]}, W] with W at least 1")
        if self.bias is not None:
            validate.array(fw, "bias", self.bias, validate.FLOATS, shape=x.shape[2:], beside=x)
        if self.initial_state is not None:
            validate.array(fw, "initial_state", self.initial_state, validate.FLOATS, shape=self.state_shape, beside=x)
        validate.one_of("activation", options.activation, (None, "silu"))
        backends.check_backend(options.backend, self.backends)
        _check_common(fw, "x", x, self.segment_ids, options, world_size)


def required(name: str, x: Array | None) -> Array:
    """For an operand whose absence would mean another op."""
    if x is None:
        raise validate.wrong_type(name, x, "an array")
    return x


def _check_common(fw: Framework, name: str, x: Array, ids: Array | None, options: Options, world_size: int) -> None:
    if ids is not None:
        validate.array(fw, "segment_ids", ids, validate.INTEGERS, shape=x.shape[:2], beside=x)
    validate.flag("return_state", options.return_state)
    validate.one_of("layout", options.layout, LAYOUTS)
    if world_size > 1 and options.layout == "zigzag" and x.shape[1] % 2:
        raise validate.wrong_shape(name, x, "an even number of sharded rows in the zigzag layout")
    if options.seq_len is not None:
        validate.integer("seq_len", options.seq_len, 0)
        if options.seq_len > x.shape[1] * world_size:
            raise validate.invalid("seq_len", options.seq_len, f"at most {x.shape[1] * world_size}")
