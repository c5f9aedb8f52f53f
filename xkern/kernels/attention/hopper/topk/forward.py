"""The forward pass.

A producer warpgroup gathers 64 keys at a time. One warpgroup computes their scores and weights, and two more
each keep half of the output. A row's reference rises only when a weight would pass 256, so those two rarely rescale.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from xkern.kernels.attention.hopper.topk.rows import (
    OPERAND,
    Keys,
    by_rows,
    gather,
    listed,
    make_buffer,
    members,
    place_of,
    without_empty_end,
)
from xkern.kernels.hopper import pipes, tiles
from xkern.kernels.hopper.instructions import (
    sync_warps,
    warp_has_any_above,
)
from xkern.kernels.hopper.pipes import acquire, claim, publish, release
from xkern.kernels.numerics import INF, LN_2, LOG2_E

_SLACK = gl.constexpr(8.0)


class Shared(NamedTuple):
    """The keys' pipes and buffers come in three parts: the values' two halves, and the rest."""

    key_pipes: Any
    keys: Any
    weight_pipe: Any
    weights: Any
    factors: Any  # by which the output shrinks, and at the end that which normalizes it


@gluon.jit
def _key_pipe():
    """Each thread of the producer reports its own copies."""
    return pipes.Pipe(pipes.barriers(2, 128), pipes.barriers(2, 1))


@gluon.jit
def _produce(shared, keys, cfg: gl.constexpr):
    ROWS: gl.constexpr = gl.SliceLayout(1, by_rows(4))
    count, following = pipes.first_count(), listed(keys, keys.first, ROWS)
    for start in range(keys.first, keys.end, 64):
        index, following = following, listed(keys, start + 64, ROWS)
        for part in gl.static_range(3 if cfg.rest else 2):
            slot = claim(shared.key_pipes[part], count)
            gather(shared.keys[part].index(slot), keys.head, index, keys.stride, part * 256)
            async_copy.mbarrier_arrive(shared.key_pipes[part].full.index(slot), increment_count=False)
        count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _weigh(shared, q_parts, keys, lse, place, size, scale, cfg: gl.constexpr):
    PARTS: gl.constexpr = 3 if cfg.rest else 2
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()
    peak = gl.full([64], -INF, gl.float32, tiles.rows_of(64))
    count, total = pipes.first_count(), gl.zeros_like(peak)
    for start in range(keys.first, keys.end, 64):
        is_listed, coming = listed(keys, start, tiles.columns_of(64)) >= 0, tiles.zero_product(64)
        for part in gl.static_range(PARTS):
            rows = shared.keys[part].index(acquire(shared.key_pipes[part], count))
            fence_async_shared()
            coming = warpgroup_mma(
                q_parts[part].index(pipes.only_slot(count)),
                rows.permute([1, 0]),
                coming,
                use_acc=part > 0,
                is_async=True,
            )
        logits = gl.where(is_listed[None, :], warpgroup_mma_wait(0, deps=[coming]) * (scale * LOG2_E), -INF)
        if cfg.rest:
            release(shared.key_pipes[2], pipes.slot_of(count, 2))
        highest = gl.max(logits, 1)
        new_peak = gl.where(highest > peak + _SLACK, highest, peak)
        base = gl.where(new_peak == -INF, 0.0, new_peak)
        weights, shrink = gl.exp2(logits - base[:, None]), gl.where(new_peak == peak, 1.0, gl.exp2(peak - base))
        claim(shared.weight_pipe, count)
        shared.weights.store(weights.to(gl.bfloat16))
        shared.factors.store(shrink)
        fence_async_shared()
        publish(shared.weight_pipe, 0)
        count, peak, total = count + 1, new_peak, gl.fma(total, shrink, gl.sum(weights, 1))
    claim(shared.weight_pipe, count)
    shared.factors.store(gl.where(total == 0, 0.0, gl.div_rn(1.0, total)))
    publish(shared.weight_pipe, 0)
    member = members(place, tiles.rows_of(64), cfg)
    head = (place.query // size * cfg.kv_heads + place.kv_head) * cfg.group + member
    gl.store(lse + head * size + place.token, (peak + gl.log2(total)) * LN_2, member >= 0)


@gluon.jit
def _add_values(shared, out, place, steps, HALF: gl.constexpr, cfg: gl.constexpr):
    """In two quarters, since one product of 256 columns needs more registers than a thread starts with."""
    count, left, right = pipes.first_count(), tiles.zero_product(128), tiles.zero_product(128)
    for _ in range(steps):
        slot = acquire(shared.key_pipes[HALF], count)
        acquire(shared.weight_pipe, count)
        shrink = shared.factors.load(tiles.rows_of(8))
        if warp_has_any_above(1.0 - shrink[:, None] + tiles.zero_product(8), 0.0):
            factor = gl.convert_layout(shrink, tiles.rows_of(128), assert_trivial=True)[:, None]
            left, right = left * factor, right * factor
        values = shared.keys[HALF].index(slot)
        growing = warpgroup_mma(shared.weights, values.slice(0, 128, 1), left, is_async=True)
        others = warpgroup_mma(shared.weights, values.slice(128, 128, 1), right, is_async=True)
        left, right = warpgroup_mma_wait(0, deps=[growing, others])
        release(shared.key_pipes[HALF], slot)
        release(shared.weight_pipe, 0)
        count += 1
    acquire(shared.weight_pipe, count)
    unit, group = shared.factors.load(tiles.rows_of(128))[:, None], place.query * cfg.kv_heads + place.kv_head
    tiles.store_rows(out, group, 0, place.member, cfg.group, HALF * 256, left * unit, 1, 512)
    tiles.store_rows(out, group, 0, place.member, cfg.group, HALF * 256 + 128, right * unit, 1, 512)


@gluon.jit
def forward(
    q, k, v, indices,  # noqa: ARG001
    q_b, q_s, q_h, k_b, k_s, k_h, size, keys, count, scale, batches, span,
    out, lse,
    cfg: gl.constexpr,
):  # fmt: skip
    place, key_pipes, key_parts, q_parts = place_of(size, batches, cfg), (_key_pipe(), _key_pipe(), _key_pipe()), (), ()
    for part in gl.static_range(3 if cfg.rest else 2):
        key_parts += (gl.allocate_shared_memory(gl.bfloat16, [2, 64, 256 if part < 2 else 64], OPERAND),)
        q_parts += (make_buffer(256 if part < 2 else 64),)
    factors = gl.allocate_shared_memory(gl.float32, [64], pipes.UNSWIZZLED)
    shared = Shared(key_pipes, key_parts, pipes.make_pipe(1, 2), make_buffer(64).index(0), factors)
    q_head = q + (place.batch * q_b + place.token * q_s + place.kv_head * cfg.group * q_h) * 8
    for part in gl.static_range(len(q_parts)):
        gather(q_parts[part].index(0), q_head, members(place, gl.SliceLayout(1, by_rows(4)), cfg), q_h, part * 256)
    async_copy.commit_group()
    first, own = (place.query // size // batches).to(gl.int32) * span, (place.batch * size + place.token) * count
    k_head = k + (place.batch * k_b + place.kv_head * k_h) * 8
    listing = without_empty_end(Keys(k_head, k_s, keys, indices + own, first, gl.minimum(first + span, count)))
    steps = gl.cdiv(listing.end - first, 64)
    gl.warp_specialize(
        [
            (_weigh, (shared, q_parts, listing, lse, place, size, scale, cfg)),
            (_add_values, (shared, out, place, steps, 0, cfg)),
            (_add_values, (shared, out, place, steps, 1, cfg)),
            (_produce, (shared, listing, cfg)),
        ],
        [4, 4, 4],
        [168, 168, 56],
    )
