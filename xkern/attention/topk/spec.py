"""The arguments of `topk_attention` and `select_topk`, and their checks."""

from typing import NamedTuple

from xkern import validate
from xkern.backends import WITH_GLUON, check_backend
from xkern.framework import Array, Framework

LARGEST_HEAD, LARGEST_VALUE, LARGEST_INDEX_HEAD = 576, 512, 256
_MOST_KEYS = 2**30  # so that the indexer counts in 32 bits


class Options(NamedTuple):
    value_size: int | None
    scale: float | None
    backend: str | None


class Operands(NamedTuple):
    q: Array
    k: Array
    v: Array | None
    sinks: Array | None
    indices: Array

    def v_dim(self, options: Options) -> int:
        return int(options.value_size or 0) if self.v is None else self.v.shape[3]

    def scale(self, options: Options) -> float:
        return self.q.shape[3] ** -0.5 if options.scale is None else options.scale

    def check(self, fw: Framework, options: Options, return_lse: bool) -> None:
        q, k, v, sinks, indices = self
        validate.array(fw, "q", q, validate.FLOATS)
        validate.axes("q", q, "B", "Sq", "Hq", "D")
        validate.array(fw, "k", k, (fw.dtype(q),), beside=q)
        validate.axes("k", k, "B", "Sk", "Hkv", "D")
        batch, size, heads, dim = q.shape
        if not 1 <= dim <= LARGEST_HEAD:
            raise validate.wrong_shape("q", q, f"[B, Sq, Hq, D] with D from 1 to {LARGEST_HEAD}")
        if k.shape[0] != batch or k.shape[3] != dim or k.shape[2] == 0 or heads % k.shape[2]:
            raise validate.wrong_shape("k", k, f"[{batch}, Sk, Hkv, {dim}] with Hkv a divisor of {heads}")
        if (v is None) == (options.value_size is None):
            raise ValueError("a call takes either v, or v=None and the value_size that it has of k's channels")
        if v is None:
            validate.integer("value_size", options.value_size, 1)
            if self.v_dim(options) > min(dim, LARGEST_VALUE):
                raise validate.invalid("value_size", options.value_size, f"at most {min(dim, LARGEST_VALUE)}")
        else:
            validate.array(fw, "v", v, (fw.dtype(q),), beside=q)
            if v.ndim != 4 or v.shape[:3] != k.shape[:3] or not 1 <= v.shape[3] <= LARGEST_VALUE:
                must = f"[{batch}, {k.shape[1]}, {k.shape[2]}, Dv] with Dv from 1 to {LARGEST_VALUE}"
                raise validate.wrong_shape("v", v, must)
        validate.array(fw, "indices", indices, validate.INDICES, beside=q)
        if indices.ndim != 3 or tuple(indices.shape[:2]) != (batch, size):
            raise validate.wrong_shape("indices", indices, f"[{batch}, {size}, T]")
        if sinks is not None:
            validate.array(fw, "sinks", sinks, validate.FLOATS, shape=(heads,), beside=q)
        if options.scale is not None:
            validate.real("scale", options.scale)
            validate.fits("scale", options.scale, "float32")
        validate.flag("return_lse", return_lse)
        check_backend(options.backend, WITH_GLUON)


class Indexer(NamedTuple):
    q: Array
    k: Array
    weights: Array
    first: Array
    last: Array

    def check(self, fw: Framework, top_k: int, backend: str | None) -> None:
        q, k = self.q, self.k
        validate.array(fw, "q", q, validate.FLOATS)
        if q.ndim != 4 or q.shape[2] == 0 or not 1 <= q.shape[3] <= LARGEST_INDEX_HEAD:
            raise validate.wrong_shape("q", q, f"[B, Sq, H, D] with some heads, and D from 1 to {LARGEST_INDEX_HEAD}")
        validate.array(fw, "k", k, (fw.dtype(q),), beside=q)
        if k.ndim != 3 or k.shape[0] != q.shape[0] or k.shape[2] != q.shape[3] or k.shape[1] > _MOST_KEYS:
            raise validate.wrong_shape("k", k, f"[{q.shape[0]}, Sk, {q.shape[3]}] with Sk at most 2^30")
        validate.array(fw, "weights", self.weights, validate.FLOATS, shape=q.shape[:3], beside=q)
        validate.array(fw, "first", self.first, validate.INDICES, shape=q.shape[:2], beside=q)
        validate.array(fw, "last", self.last, validate.INDICES, shape=q.shape[:2], beside=q)
        validate.integer("top_k", top_k, 1)
        if top_k > _MOST_KEYS:
            raise validate.invalid("top_k", top_k, "at most 2^30")
        check_backend(backend)
