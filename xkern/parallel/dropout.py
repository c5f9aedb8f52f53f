"""Dropout's draws: an odd, random 32-bit number for each query of each head, and one for each key.

A pair is dropped if the product of its two, as an int32, is below a threshold. That costs a kernel one multiplication.
A draw is a hash of the seed, the batch index, the head, and the token's index in the whole sequence. It then goes
wherever its token goes, so no strategy or backend changes which pairs are dropped.
"""

from typing import Any

from xkern import validate
from xkern.attention.spec import Spec
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv
from xkern.parallel import layouts
from xkern.scalars import plain

# As int32. The factors are those of MurmurHash3's last step.
_GOLDEN, _FIRST_FACTOR, _SECOND_FACTOR = (x - 2**32 for x in (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35))
_SEEDS = (*validate.INTEGERS, "uint64")


def checked_seed(fw: Framework, seed: Any) -> int | Array:
    """An array as it is, and a number as an int64 with the same 64 bits."""
    if fw.is_array(seed):
        validate.array(fw, "seed", seed, _SEEDS, shape=())
        return seed
    validate.integer("seed", seed := plain("seed", seed))
    if not -(2**63) <= seed < 2**64:
        raise validate.invalid("seed", seed, "an integer of at most 64 bits")
    return seed - 2**64 if seed >= 2**63 else seed


def draws(
    fw: Framework, seed: Array, shape: tuple[int, ...], spec: Spec, ranks: int, rank: int | Array, uses_kernel: bool
) -> Array:
    """For this rank's queries if `shape` is [B, S, H], and for its keys if [B, S]. `seed` is two int32, low first."""
    size, heads, first_head = shape[1], shape[2] if shape[2:] else 1, 2 if shape[2:] else 1
    shard, layout = size - spec.joint_len, spec.layout if ranks > 1 else "contiguous"
    text = shard * ranks if spec.seq_len is None else spec.seq_len
    if uses_kernel:
        origins, elements = layouts.origins(layout, ranks, rank, shard), tiles.STREAMING["addcmul"].elements
        count, pitch = shape[0] * size * heads, layouts.pitch(layout, ranks)
        arguments = {
            "count": count, "size": size, "heads": heads, "first_head": first_head, "half": shard // len(origins),
            "shard": shard, "first": origins[0], "second": origins[-1], "pitch": pitch, "text": text,
            "ELEMENTS": elements,
        }  # fmt: skip
        plan = Launch("attention.dropout.draw", cdiv(count, elements), arguments, (Output(shape, "int32"),))
        return fw.launch(plan, [seed])[0]
    batch, row, head = (fw.cast(fw.arange(n, seed), "int32") for n in (shape[0], size, heads))
    index = fw.xp.where(row < shard, layouts.positions(fw, row, shard, layout, ranks, rank), row + (text - shard))
    state = _mix(_mix(_mix(seed[0] ^ _GOLDEN) ^ seed[1]) ^ batch[:, None, None] * _GOLDEN)
    stream = _mix(state ^ (head[None, None] + first_head) * _GOLDEN)
    return (_mix(_mix(fw.cast(index, "int32")[None, :, None] ^ stream) ^ state) | 1).reshape(shape)


def _mix(x: Array) -> Array:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST_FACTOR
    x = (x ^ ((x >> 13) & 0x7FFFF)) * _SECOND_FACTOR
    return x ^ ((x >> 16) & 0xFFFF)
