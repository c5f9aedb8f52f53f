"""The arguments of `nosa_select_blocks`, and their checks."""

import math
from typing import Any, NamedTuple

from xkern import validate
from xkern.attention.checks import check_qk, check_scale
from xkern.attention.spec import parse_scale
from xkern.backends import check_backend
from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv
from xkern.ops import mean_pool

_MOST_BLOCKS, _LARGEST_SIZE = 2**16, 2**28  # one program holds the scores of all blocks, and counts in 32 bits
_LEAST = {
    "top_k": 1,
    "query_top_k": 0,
    "init_blocks": 0,
    "local_blocks": 0,
    "kernel_size": 1,
    "stride": 1,
    "block_size": 1,
}


class Arrays(NamedTuple):
    q: Array
    k: Array
    key_bias: Array
    pooled_k: Array  # this and the next two may be None
    pooled_bias: Array
    scale_array: Array


class Options(NamedTuple):
    top_k: int
    query_top_k: int
    init_blocks: int
    local_blocks: int
    kernel_size: int
    stride: int
    block_size: int
    scale: float | None
    backend: str | None

    def pooling(self, length: int) -> mean_pool.Options:
        return mean_pool.Options(length, self.kernel_size, self.stride, False, 0.0, False, self.backend)

    @property
    def overlap(self) -> int:
        """The most windows that overlap one block."""
        step = math.gcd(self.block_size, self.stride)  # of the offsets between a block's start and a window's
        return cdiv(self.block_size + (self.kernel_size - 1) // step * step, self.stride)


def parse(
    fw: Framework, q: Array, k: Array, bias: Array, pooled: Any, sizes: tuple[int, ...], scale: Any, backend: str | None
) -> tuple[Arrays, Options]:
    check_qk(fw, q, k)
    validate.array(fw, "key_bias", bias, validate.FLOATS, shape=k.shape[:3], beside=q)
    for (name, least), size in zip(_LEAST.items(), sizes, strict=True):
        validate.integer(name, size, least)
        if size > _LARGEST_SIZE:
            raise validate.invalid(name, size, "at most 2^28")
    number, scale_array = parse_scale(fw, scale, q)
    check_scale(fw, number, scale_array)
    check_backend(backend)
    options = Options._make((*sizes, number, backend))
    if options.query_top_k > options.top_k:
        raise validate.invalid("query_top_k", options.query_top_k, f"at most top_k, {options.top_k}")
    batch, length, heads, dim = k.shape
    if batch * heads * q.shape[1] * options.top_k > mean_pool.MOST_ELEMENTS:
        raise validate.invalid("top_k", options.top_k, "small enough for a result of at most 2^36 elements")
    if length > min(_MOST_BLOCKS * options.block_size, _LARGEST_SIZE):
        raise validate.wrong_shape("k", k, f"at most {_MOST_BLOCKS:,} blocks and 2^28 tokens long")
    if pooled is None:
        return Arrays(q, k, bias, None, None, scale_array), options
    if not isinstance(pooled, tuple | list) or len(pooled) != 2:
        raise validate.wrong_type("pooled", pooled, "a pair of the pooled keys and the pooled bias")
    shape = batch, options.pooling(length).windows, heads, dim
    validate.array(fw, "pooled[0]", pooled[0], (fw.dtype(q),), shape=shape, beside=q)
    validate.array(fw, "pooled[1]", pooled[1], validate.FLOATS, shape=shape[:3], beside=q)
    return Arrays(q, k, bias, pooled[0], pooled[1], scale_array), options
