"""`attention/topk.py` for a bf16 latent: 512 channels that are keys and values, and 64 more or none.

Forward. A producer warpgroup gathers 64 keys at a time. One warpgroup computes their scores and weights, and two more
each keep half of the output. A row's reference rises only when a weight would pass 256, so those two rarely rescale.

Backward. One walk gives both gradients. The next keys arrive while a step's terms of dK are added to global memory.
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

from xkern.kernels.hopper import pipes, tiles
from xkern.kernels.hopper.instructions import (
    add_in_fours,
    async_load,
    count_and_release,
    opaque,
    read_and_acquire,
    sync_warps,
    warp_has_any_above,
)
from xkern.kernels.hopper.pipes import acquire, claim, publish, release
from xkern.kernels.numerics import INF, LN_2, LOG2_E

_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_SLACK = gl.constexpr(8.0)


class Place(NamedTuple):
    query: Any  # among all, and among the parts of split lists
    batch: Any
    token: Any
    kv_head: Any
    member: Any  # the first of its heads in their group


class Keys(NamedTuple):
    head: Any  # points at the first key
    stride: Any
    size: Any
    indices: Any  # points at the query's list
    first: Any
    end: Any


class Shared(NamedTuple):
    """The keys' pipes and buffers come in three parts: the values' two halves, and the rest."""

    key_pipes: Any
    keys: Any
    weight_pipe: Any
    weights: Any
    factors: Any  # by which the output shrinks, and at the end that which normalizes it


@gluon.constexpr_function
def _by_rows(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _side_by_side(columns):
    """A product of which each of two warpgroups has half the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def _place(size, batches, cfg: gl.constexpr):
    BLOCKS: gl.constexpr = (cfg.group + 63) // 64
    program = gl.program_id(0).to(gl.int64)
    query = program // (BLOCKS * cfg.kv_heads)
    member = (program % BLOCKS * 64).to(gl.int32)
    return Place(query, query // size % batches, query % size, program // BLOCKS % cfg.kv_heads, member)


@gluon.jit
def _listed(keys, start, LAYOUT: gl.constexpr):
    """64 entries of the list, with -1 for those that name no key."""
    slot = start + gl.arange(0, 64, LAYOUT)
    index = gl.load(keys.indices + slot, slot < keys.end, -1)
    return gl.where((index >= 0) & (index < keys.size), index, -1).to(gl.int32)


@gluon.jit
def _members(place, LAYOUT: gl.constexpr, cfg: gl.constexpr):
    member = place.member + gl.arange(0, 64, LAYOUT)
    return gl.where(member < cfg.group, member, -1)


@gluon.jit
def _gather(buffer, array, index, stride, FIRST: gl.constexpr):
    """Starts to copy these rows from channel FIRST on, and zeros for a negative index. `stride` counts in eights."""
    channel = FIRST + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, index.type.layout.parent))
    async_load(buffer, (array + index.to(gl.int64) * stride * 8)[:, None] + channel[None, :], (index >= 0)[:, None])


@gluon.jit
def _buffer(CHANNELS: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [1, 64, CHANNELS], _OPERAND)


@gluon.jit
def _key_pipe():
    """Each thread of the producer reports its own copies."""
    return pipes.Pipe(pipes.barriers(2, 128), pipes.barriers(2, 1))


@gluon.jit
def _produce(shared, keys, cfg: gl.constexpr):
    ROWS: gl.constexpr = gl.SliceLayout(1, _by_rows(4))
    count, following = pipes.first_count(), _listed(keys, keys.first, ROWS)
    for start in range(keys.first, keys.end, 64):
        index, following = following, _listed(keys, start + 64, ROWS)
        for part in gl.static_range(3 if cfg.rest else 2):
            slot = claim(shared.key_pipes[part], count)
            _gather(shared.keys[part].index(slot), keys.head, index, keys.stride, part * 256)
            async_copy.mbarrier_arrive(shared.key_pipes[part].full.index(slot), increment_count=False)
        count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _weigh(shared, q_parts, q_head, q_h, keys, lse, place, size, scale, cfg: gl.constexpr):
    PARTS: gl.constexpr = 3 if cfg.rest else 2
    for part in gl.static_range(PARTS):
        _gather(q_parts[part].index(0), q_head, _members(place, gl.SliceLayout(1, _by_rows(4)), cfg), q_h, part * 256)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()
    peak = gl.full([64], -INF, gl.float32, tiles.rows_of(64))
    count, total = pipes.first_count(), gl.zeros_like(peak)
    for start in range(keys.first, keys.end, 64):
        is_listed, coming = _listed(keys, start, tiles.columns_of(64)) >= 0, tiles.zero_product(64)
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
    member = _members(place, tiles.rows_of(64), cfg)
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
    place, key_pipes, key_parts, q_parts = _place(size, batches, cfg), (_key_pipe(), _key_pipe(), _key_pipe()), (), ()
    for part in gl.static_range(3 if cfg.rest else 2):
        key_parts += (gl.allocate_shared_memory(gl.bfloat16, [2, 64, 256 if part < 2 else 64], _OPERAND),)
        q_parts += (_buffer(256 if part < 2 else 64),)
    factors = gl.allocate_shared_memory(gl.float32, [64], pipes.UNSWIZZLED)
    shared = Shared(key_pipes, key_parts, pipes.make_pipe(1, 2), _buffer(64).index(0), factors)
    first, own = (place.query // size // batches).to(gl.int32) * span, (place.batch * size + place.token) * count
    k_head = k + (place.batch * k_b + place.kv_head * k_h) * 8
    listing = Keys(k_head, k_s, keys, indices + own, first, gl.minimum(first + span, count))
    q_head = q + (place.batch * q_b + place.token * q_s + place.kv_head * cfg.group * q_h) * 8
    steps = gl.cdiv(listing.end - first, 64)
    gl.warp_specialize(
        [
            (_weigh, (shared, q_parts, q_head, q_h, listing, lse, place, size, scale, cfg)),
            (_add_values, (shared, out, place, steps, 0, cfg)),
            (_add_values, (shared, out, place, steps, 1, cfg)),
            (_produce, (shared, listing, cfg)),
        ],
        [4, 4, 4],
        [168, 168, 56],
    )


@gluon.jit
def _deltas(out, grad, member):
    total = gl.zeros([64, 64], gl.float32, _by_rows(8))
    at = member[:, None] * 512 + gl.arange(0, 64, gl.SliceLayout(0, _by_rows(8)))[None, :]
    for first in gl.static_range(0, 512, 64):
        outs, grads = (
            gl.load(out + at + first, (member >= 0)[:, None], 0),
            gl.load(grad + at + first, (member >= 0)[:, None], 0),
        )
        total = gl.fma(outs.to(gl.float32), grads.to(gl.float32), total)
    return gl.sum(total, 1)


@gluon.jit
def _product(left, right, acc=None):
    COLUMNS: gl.constexpr = right.shape[1]
    if acc is None:
        zeros = gl.zeros([64, COLUMNS], gl.float32, _side_by_side(COLUMNS))
        coming = warpgroup_mma(left, right, zeros, use_acc=False, is_async=True)
    else:
        coming = warpgroup_mma(left, right, acc, is_async=True)
    return coming


@gluon.constexpr_function
def _in_fours(columns):
    """A product's layout, where a thread's four channels of each 16 count as adjacent."""
    within = [[0, 1], [0, 2], [8, 0]] + [[0, 16 << n] for n in range((columns // 32).bit_length() - 1)]
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(within, lanes, [[16, 0], [32, 0], [0, columns // 2]], [], [64, columns])


@gluon.jit
def _add_terms(sums, index, coming, FIRST: gl.constexpr, cfg: gl.constexpr):
    terms = warpgroup_mma_wait(0, deps=[coming])
    COLUMNS: gl.constexpr = terms.shape[1]
    terms = terms.reshape([64, COLUMNS // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([64, COLUMNS])
    terms = gl.convert_layout(terms, _in_fours(COLUMNS), assert_trivial=True)
    index = gl.convert_layout(index, gl.SliceLayout(1, _in_fours(COLUMNS)), assert_trivial=True)[:, None]
    channel = FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, _in_fours(COLUMNS)))[None, :]
    add_in_fours(sums + index.to(gl.int64) * (cfg.kv_heads * cfg.dim) + channel, terms, index)


@gluon.jit
def _gather_head(first, rest, array, index, stride, cfg: gl.constexpr):
    _gather(first, array, index, stride, 0)
    if cfg.rest:
        _gather(rest, array, index, stride, 512)
    async_copy.commit_group()


@gluon.jit
def _await_wave(finished, wave, tries):
    """Programs that walk sorted lists in step find each other's keys and sums in the L2 cache.

    So one waits for the warps of the wave before, but never for long, since that may lack multiprocessors.
    """
    while (tries > 0) & (read_and_acquire(finished) < gl.program_id(0) // wave * wave * gl.num_warps()):
        tries -= 1


@gluon.jit
def _matrices(buffers, slot):
    matrices = ()
    for n in gl.static_range(len(buffers)):
        matrices += (buffers[n].index(slot),)
    return matrices


@gluon.jit
def _store_part(rows, member, values, FIRST: gl.constexpr, cfg: gl.constexpr):
    member = gl.convert_layout(member, gl.SliceLayout(1, values.type.layout), assert_trivial=True)[:, None]
    channel = FIRST + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(rows + member * cfg.dim + channel, values.to(gl.bfloat16), member >= 0)


@gluon.jit
def backward(
    q, k, v, indices, out, lse, grad, lse_grad,  # noqa: ARG001
    q_b, q_s, q_h, k_b, k_s, k_h, size, keys, count, scale, batches, wave,
    q_grad, k_sums, finished,
    LSE_GRAD: gl.constexpr, cfg: gl.constexpr,
):  # fmt: skip
    """In `k_sums`, 16 channels are in the order [4, 2, 2] and not [2, 4, 2], so that a thread adds four at once."""
    COPIED: gl.constexpr = gl.SliceLayout(1, _by_rows(8))
    ROWS: gl.constexpr = gl.SliceLayout(1, _side_by_side(64))
    buffers = _buffer(512), _buffer(64), _buffer(512), _buffer(64), _buffer(512), _buffer(64), _buffer(64)
    place = _place(size, batches, cfg)
    listing = Keys(
        k + (place.batch * k_b + place.kv_head * k_h) * 8, k_s, keys, indices + place.query * count, 0, count
    )
    group, member = (place.query * cfg.kv_heads + place.kv_head) * cfg.group, _members(place, COPIED, cfg)
    q_head = q + (place.batch * q_b + place.token * q_s + place.kv_head * cfg.group * q_h) * 8
    _gather(buffers[4].index(0), grad + group * 512, member, 64, 0)
    _gather_head(buffers[0].index(0), buffers[1].index(0), q_head, member, q_h, cfg)
    _gather_head(buffers[2].index(0), buffers[3].index(0), listing.head, _listed(listing, 0, COPIED), k_s, cfg)
    delta, member = _deltas(out + group * 512, grad + group * 512, member), _members(place, ROWS, cfg)
    at_lse = ((place.batch * cfg.kv_heads + place.kv_head) * cfg.group + member) * size + place.token
    delta, base = gl.convert_layout(delta, ROWS), gl.load(lse + at_lse, member >= 0, -INF) * LOG2_E
    if LSE_GRAD:
        delta -= gl.load(lse_grad + at_lse, member >= 0, 0.0)
    sums = k_sums + (place.batch * keys * cfg.kv_heads + place.kv_head) * cfg.dim
    acc, acc_rest = (
        gl.zeros([64, 512], gl.float32, _side_by_side(512)),
        gl.zeros([64, 64], gl.float32, _side_by_side(64)),
    )
    _await_wave(finished, wave, count // 32)
    for start in range(0, count, 64):
        q_first, q_rest, k_first, k_rest, grads, weights, score_grads = _matrices(
            buffers, pipes.only_slot(opaque(start).to(gl.uint32))
        )
        is_listed = _listed(listing, start, gl.SliceLayout(0, _side_by_side(64))) >= 0
        index, following = _listed(listing, start, ROWS), _listed(listing, start + 64, COPIED)
        async_copy.wait_group(0)
        fence_async_shared()
        sync_warps()
        coming = _product(q_first, k_first.permute([1, 0]))
        if cfg.rest:
            coming = _product(q_rest, k_rest.permute([1, 0]), coming)
        coming_grads = _product(grads, k_first.permute([1, 0]))
        counts = is_listed[None, :] & (base != -INF)[:, None]
        logits = gl.fma(warpgroup_mma_wait(1, deps=[coming]), scale * LOG2_E, -base[:, None])
        shares = gl.where(counts, gl.exp2(logits), 0.0)
        logit_grads = shares * (warpgroup_mma_wait(0, deps=[coming_grads]) - delta[:, None])
        weights.store(shares.to(gl.bfloat16))
        score_grads.store(gl.where(counts, logit_grads * scale, 0.0).to(gl.bfloat16))
        fence_async_shared()
        sync_warps()
        if cfg.rest:
            growing, growing_rest = _product(score_grads, k_first, acc), _product(score_grads, k_rest, acc_rest)
            acc, acc_rest = warpgroup_mma_wait(0, deps=[growing, growing_rest])
        else:
            acc = warpgroup_mma_wait(0, deps=[_product(score_grads, k_first, acc)])
        sync_warps()
        _gather_head(k_first, k_rest, listing.head, following, k_s, cfg)
        for first in gl.static_range(0, 512, 128):
            terms = _product(weights.permute([1, 0]), grads.slice(first, 128, 1))
            _add_terms(
                sums, index, _product(score_grads.permute([1, 0]), q_first.slice(first, 128, 1), terms), first, cfg
            )
        if cfg.rest:
            _add_terms(sums, index, _product(score_grads.permute([1, 0]), q_rest), 512, cfg)
    count_and_release(finished)
    async_copy.wait_group(0)
    _store_part(q_grad + group * cfg.dim, member, acc, 0, cfg)
    if cfg.rest:
        _store_part(q_grad + group * cfg.dim, member, acc_rest, 512, cfg)
