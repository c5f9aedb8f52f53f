"""The arguments of `attention` and `ring_attention`, and their checks."""

from typing import Any, NamedTuple

from xkern import validate
from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv
from xkern.ring import layouts

BLOCK_SIZES = (64, 128)


class Options(NamedTuple):
    causal: bool
    scale: float | None
    left: int
    right: int
    softcap: float | None
    block_size: int
    layout: str
    seq_len: int | None
    joint_len: int
    backend: str | None
    deterministic: bool = False


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    q_ids: Array | None
    k_ids: Array | None
    block_mask: Array | None


def parse_window(window: Any) -> tuple[int, int]:
    if window is None:
        return -1, -1
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise validate.invalid("window", window, "None or a pair (left, right)")
    validate.integer("window[0]", window[0], -1)
    validate.integer("window[1]", window[1], -1)
    return window[0], window[1]


def parse_segments(segment_ids: Any) -> tuple[Array | None, Array | None]:
    if not isinstance(segment_ids, tuple | list):
        return segment_ids, segment_ids
    if len(segment_ids) != 2 or segment_ids[0] is None or segment_ids[1] is None:
        raise validate.wrong_type("segment_ids", segment_ids, "an array or a pair of arrays")
    return segment_ids[0], segment_ids[1]


def check_qk(fw: Framework, q: Array, k: Array) -> None:
    validate.array(fw, "q", q, validate.FLOATS)
    validate.axes("q", q, "B", "Sq", "Hq", "D")
    validate.array(fw, "k", k, (fw.dtype(q),), beside=q)
    validate.axes("k", k, "B", "Sk", "Hkv", "D")
    batch, _, heads, dim = q.shape
    if not 1 <= dim <= 256:
        raise validate.wrong_shape("q", q, "[B, Sq, Hq, D] with D from 1 to 256")
    divides = heads == 0 or (k.shape[2] != 0 and heads % k.shape[2] == 0)
    if k.shape[0] != batch or k.shape[3] != dim or not divides:
        raise validate.wrong_shape("k", k, f"[{batch}, Sk, Hkv, {dim}] with Hkv a divisor of {heads}")


def check_inputs(fw: Framework, inputs: Inputs, options: Options) -> None:
    """What can be checked without knowing how the sequence is sharded."""
    q, k, v, q_ids, k_ids, _ = inputs
    check_qk(fw, q, k)
    validate.array(fw, "v", v, (fw.dtype(q),), shape=k.shape, beside=q)
    if q_ids is not None:
        validate.array(fw, "segment_ids", q_ids, validate.INTEGERS, shape=q.shape[:2], beside=q)
        validate.array(fw, "segment_ids (of the keys)", k_ids, validate.INTEGERS, shape=k.shape[:2], beside=q)
    validate.flag("causal", options.causal)
    validate.flag("deterministic", options.deterministic)
    if options.scale is not None:
        validate.real("scale", options.scale)
        validate.fits("scale", options.scale, "float32")
    if options.softcap is not None:
        validate.real("softcap", options.softcap)
        if options.softcap <= 0:
            raise validate.invalid("softcap", options.softcap, "positive, or None")
    validate.integer("block_size", options.block_size)
    validate.one_of("block_size", options.block_size, BLOCK_SIZES)
    validate.one_of("layout", options.layout, layouts.LAYOUTS)
    validate.integer("joint_len", options.joint_len, 0)
    if options.joint_len > q.shape[1] or options.joint_len > k.shape[1]:
        raise validate.invalid("joint_len", options.joint_len, f"at most {min(q.shape[1], k.shape[1])}")
    if options.joint_len and (options.causal or options.left >= 0 or options.right >= 0):
        raise validate.invalid("joint_len", options.joint_len, "0 when causal or window is given")


def check(fw: Framework, inputs: Inputs, options: Options, world_size: int) -> None:
    check_inputs(fw, inputs, options)
    sizes = [x.shape[1] - options.joint_len for x in (inputs.q, inputs.k)]
    if world_size > 1 and options.layout == "zigzag":
        for name, x, size in (("q", inputs.q, sizes[0]), ("k", inputs.k, sizes[1])):
            if size % 2:
                raise validate.wrong_shape(name, x, "an even number of sharded rows in the zigzag layout")
    if options.seq_len is not None:
        validate.integer("seq_len", options.seq_len, 0)
        if sizes[0] != sizes[1]:
            raise validate.invalid("seq_len", options.seq_len, "None when q and k differ in length")
        if options.seq_len > sizes[0] * world_size:
            raise validate.invalid("seq_len", options.seq_len, f"at most {sizes[0] * world_size}")
    if inputs.block_mask is not None:
        _check_block_mask(fw, inputs, options, world_size, sizes)


def _check_block_mask(fw: Framework, inputs: Inputs, options: Options, world_size: int, sizes: list[int]) -> None:
    mask: Array = inputs.block_mask
    validate.array(fw, "block_mask", mask, ("bool",), beside=inputs.q)
    validate.axes("block_mask", mask, "B or 1", "Hq or 1", "Qb", "Kb")
    block, text = options.block_size, options.joint_len
    if world_size > 1 and options.layout == "striped":
        raise validate.invalid("layout", "striped", "'contiguous' or 'zigzag' when block_mask is given")
    multiple = block * layouts.chunks_per_rank(options.layout) if world_size > 1 else block
    for name, x, size in (("q", inputs.q, sizes[0]), ("k", inputs.k, sizes[1])):
        if (world_size > 1 or text) and size % multiple:
            must = f"a multiple of {multiple} sharded rows, such as {cdiv(size, multiple) * multiple}"
            raise validate.wrong_shape(name, x, f"{must}, to line up with block_mask")
    allowed = [tuple(cdiv(size * world_size + text, block) for size in sizes)]
    if options.seq_len is not None and (text == 0 or options.seq_len % block == 0):
        allowed.append((cdiv(options.seq_len + text, block),) * 2)
    batch, _, heads, _ = inputs.q.shape
    if mask.shape[0] not in (1, batch) or mask.shape[1] not in (1, heads) or tuple(mask.shape[2:]) not in allowed:
        rows, columns = allowed[-1]
        raise validate.wrong_shape("block_mask", mask, f"[{batch} or 1, {heads} or 1, {rows}, {columns}]")
