"""One walk gives both gradients. The next keys arrive while a step's terms of dK are added to global memory."""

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
    Keys,
    by_rows,
    gather,
    listed,
    make_buffer,
    members,
    place_of,
    without_empty_end,
)
from xkern.kernels.hopper import pipes
from xkern.kernels.hopper.instructions import (
    add_in_fours,
    count_and_release,
    opaque,
    prefetch_lines,
    read_and_acquire,
    sync_warps,
)
from xkern.kernels.numerics import INF, LOG2_E

_SPARSE = gl.constexpr(32)  # keys for each entry. With fewer, other programs have mostly fetched a key's sums already
_MANY_SHARED = gl.constexpr(16)  # of 64 entries


class Shared(NamedTuple):
    """A head comes as its first 512 channels, and the rest."""

    q_first: Any
    q_rest: Any
    k_first: Any
    k_rest: Any
    grads: Any
    weights: Any
    score_grads: Any


@gluon.constexpr_function
def _side_by_side(columns):
    """A product of which each of two warpgroups has half the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def _deltas(out, grad, member):
    total = gl.zeros([64, 64], gl.float32, by_rows(8))
    at = member[:, None] * 512 + gl.arange(0, 64, gl.SliceLayout(0, by_rows(8)))[None, :]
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
def _in_lines(columns):
    """Eight lanes hold 128 bytes of a key's sums, which the L2 cache adds faster than two halves."""
    within = [[0, 1], [0, 2], [1, 0], [8, 0]] + [[0, 32]] * (columns // 128)
    lanes = [[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(within, lanes, [[16, 0], [32, 0], [0, columns // 2]], [], [64, columns])


@gluon.jit
def _key_terms(shared, FIRST: gl.constexpr):
    """Of 128 channels, which are both keys' and values'."""
    terms = _product(shared.weights.permute([1, 0]), shared.grads.slice(FIRST, 128, 1))
    return _product(shared.score_grads.permute([1, 0]), shared.q_first.slice(FIRST, 128, 1), terms)


@gluon.jit
def _add_terms(sums, index, coming, FIRST: gl.constexpr, cfg: gl.constexpr, LATER: gl.constexpr = 0):
    """The LATER products run on meanwhile."""
    terms = warpgroup_mma_wait(LATER, deps=[coming])
    COLUMNS: gl.constexpr = terms.shape[1]
    terms = terms.reshape([64, COLUMNS // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([64, COLUMNS])
    terms = gl.convert_layout(terms, _in_lines(COLUMNS))
    index = gl.convert_layout(index, gl.SliceLayout(1, _in_lines(COLUMNS)), assert_trivial=True)[:, None]
    channel = FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, _in_lines(COLUMNS)))[None, :]
    add_in_fours(sums + index.to(gl.int64) * (cfg.kv_heads * cfg.dim) + channel, terms, index)


@gluon.jit
def _gather_head(first, rest, array, index, stride, cfg: gl.constexpr):
    gather(first, array, index, stride, 0)
    if cfg.rest:
        gather(rest, array, index, stride, 512)
    async_copy.commit_group()


@gluon.jit
def _await_wave(finished, wave, tries):
    """Programs that walk sorted lists in step find each other's keys and sums in the L2 cache.

    So one waits for the warps of the wave before, but never for long, since that may lack multiprocessors.
    """
    while (tries > 0) & (read_and_acquire(finished) < gl.program_id(0) // wave * wave * gl.num_warps()):
        tries -= 1


@gluon.jit
def _is_like_the_last(listing, place, count):
    """Whether the query before lists many of the same keys, going by the middle of the two lists."""
    LAYOUT: gl.constexpr = _side_by_side(64)
    before = Keys(listing.head, 0, listing.size, listing.indices - (place.query > 0) * count, 0, count)
    ours = listed(listing, listing.end // 2, gl.SliceLayout(1, LAYOUT))
    theirs = listed(before, listing.end // 2, gl.SliceLayout(0, LAYOUT))
    return gl.sum(gl.sum((ours[:, None] == theirs[None, :]).to(gl.int32), 1), 0) >= _MANY_SHARED


@gluon.jit
def _prefetch_sums(sums, listing, start, cfg: gl.constexpr):
    """Additions that miss the L2 cache are so slow that the programs fall out of step."""
    LAYOUT: gl.constexpr = _side_by_side(32)
    index = listed(listing, start, gl.SliceLayout(1, LAYOUT))[:, None]
    channel = gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :] * 32
    lines = sums + index.to(gl.int64) * (cfg.kv_heads * cfg.dim) + channel
    prefetch_lines(lines, gl.where(channel < cfg.dim, index, -1))


@gluon.jit
def _matrices(buffers, start):
    """Anew for each group of products, or the descriptors that they share would fill the registers."""
    slot, matrices = pipes.only_slot(opaque(start).to(gl.uint32)), ()
    for n in gl.static_range(len(buffers)):
        matrices += (buffers[n].index(slot),)
    return Shared(*matrices)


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
    COPIED: gl.constexpr = gl.SliceLayout(1, by_rows(8))
    ROWS: gl.constexpr = gl.SliceLayout(1, _side_by_side(64))
    buffers = (
        make_buffer(512),
        make_buffer(64),
        make_buffer(512),
        make_buffer(64),
        make_buffer(512),
        make_buffer(64),
        make_buffer(64),
    )
    place = place_of(size, batches, cfg)
    listing = Keys(
        k + (place.batch * k_b + place.kv_head * k_h) * 8, k_s, keys, indices + place.query * count, 0, count
    )
    group, member = (place.query * cfg.kv_heads + place.kv_head) * cfg.group, members(place, COPIED, cfg)
    q_head = q + (place.batch * q_b + place.token * q_s + place.kv_head * cfg.group * q_h) * 8
    gather(buffers[4].index(0), grad + group * 512, member, 64, 0)
    _gather_head(buffers[0].index(0), buffers[1].index(0), q_head, member, q_h, cfg)
    _gather_head(buffers[2].index(0), buffers[3].index(0), listing.head, listed(listing, 0, COPIED), k_s, cfg)
    delta, member = _deltas(out + group * 512, grad + group * 512, member), members(place, ROWS, cfg)
    at_lse = ((place.batch * cfg.kv_heads + place.kv_head) * cfg.group + member) * size + place.token
    delta, base = gl.convert_layout(delta, ROWS), gl.load(lse + at_lse, member >= 0, -INF) * LOG2_E
    if LSE_GRAD:
        delta -= gl.load(lse_grad + at_lse, member >= 0, 0.0)
    sums = k_sums + (place.batch * keys * cfg.kv_heads + place.kv_head) * cfg.dim
    acc, acc_rest = (
        gl.zeros([64, 512], gl.float32, _side_by_side(512)),
        gl.zeros([64, 64], gl.float32, _side_by_side(64)),
    )
    listing = without_empty_end(listing)
    prefetches = listing.end < keys // _SPARSE
    if prefetches:
        prefetches = not _is_like_the_last(listing, place, count)
    _await_wave(finished, wave, listing.end // gl.where(prefetches, 4, 32))  # sparse lists lose more out of step
    for start in range(0, listing.end, 64):
        is_listed = listed(listing, start, gl.SliceLayout(0, _side_by_side(64))) >= 0
        index = listed(listing, start, gl.SliceLayout(1, _in_lines(64)))
        following = listed(listing, start + 64, COPIED)
        async_copy.wait_group(0)
        fence_async_shared()
        sync_warps()
        shared = _matrices(buffers, start)
        coming = _product(shared.q_first, shared.k_first.permute([1, 0]))
        if cfg.rest:
            coming = _product(shared.q_rest, shared.k_rest.permute([1, 0]), coming)
        shared = _matrices(buffers, start)
        coming_grads = _product(shared.grads, shared.k_first.permute([1, 0]))
        if prefetches & (place.member == 0):
            _prefetch_sums(sums, listing, start, cfg)
        counts = is_listed[None, :] & (base != -INF)[:, None]
        logits = gl.fma(warpgroup_mma_wait(1, deps=[coming]), scale * LOG2_E, -base[:, None])
        shares = gl.where(counts, gl.exp2(logits), 0.0)
        logit_grads = shares * (warpgroup_mma_wait(0, deps=[coming_grads]) - delta[:, None])
        shared = _matrices(buffers, start)
        shared.weights.store(shares.to(gl.bfloat16))
        shared.score_grads.store(gl.where(counts, logit_grads * scale, 0.0).to(gl.bfloat16))
        fence_async_shared()
        sync_warps()
        terms, growing = _key_terms(shared, 0), _product(shared.score_grads, shared.k_first, acc)
        if cfg.rest:
            growing_rest = _product(shared.score_grads, shared.k_rest, acc_rest)
            _add_terms(sums, index, terms, 0, cfg, 2)
            acc, acc_rest = warpgroup_mma_wait(0, deps=[growing, growing_rest])
        else:
            _add_terms(sums, index, terms, 0, cfg, 1)
            acc = warpgroup_mma_wait(0, deps=[growing])
        sync_warps()
        shared = _matrices(buffers, start)
        _gather_head(shared.k_first, shared.k_rest, listing.head, following, k_s, cfg)
        for first in gl.static_range(128, 512, 128):
            _add_terms(sums, index, _key_terms(shared, first), first, cfg)
        if cfg.rest:
            _add_terms(sums, index, _product(shared.score_grads.permute([1, 0]), shared.q_rest), 512, cfg)
    count_and_release(finished)
    async_copy.wait_group(0)
    _store_part(q_grad + group * cfg.dim, member, acc, 0, cfg)
    if cfg.rest:
        _store_part(q_grad + group * cfg.dim, member, acc_rest, 512, cfg)
