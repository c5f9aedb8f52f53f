"""The forward pass.

Softmax needs a reference to subtract, but any visible logit will do as long as no weight grows too large. So a row
keeps the maximum of its first tile, and later tiles skip the maximum and the rescaling. Their sums show a large weight.
Only then does that warp take the tile again, against a new maximum.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from xkern.kernels.attention.dropout import boosted
from xkern.kernels.attention.hopper import edges, jobs, pairs
from xkern.kernels.attention.scores import bias_row, capped, logit_scale, read_scaling, with_bias
from xkern.kernels.attention.sinks import with_sink
from xkern.kernels.attention.softmax import against_maximum, merged, natural_lse
from xkern.kernels.attention.traversal import Band, locate, tile_start
from xkern.kernels.hopper import pipes, tiles
from xkern.kernels.hopper.instructions import give_turn, opaque, opaque_pairs, take_turn, warp_has_any_above
from xkern.kernels.hopper.pipes import acquire, claim, release, slot_of
from xkern.kernels.numerics import INF, load_wide

_LARGEST_FP16_WEIGHT, _LARGEST_WEIGHT = gl.constexpr(2.0**15), gl.constexpr(2.0**40)
_NO_REFERENCE = gl.constexpr(-3.4028234e38)  # against this, a masked key weighs 0 and any other too much
# Slots in the ring buffer of each tile's mask flags. The producer runs at most `stages` tiles ahead, so 3 stages fit.
_FLAG_SLOTS = gl.constexpr(4)


class Shared(NamedTuple):
    mailbox: Any
    q_pipe: Any
    k_pipe: Any
    v_pipe: Any
    q: Any
    k: Any
    v: Any
    flags: Any
    biases: Any
    spare_barrier: Any
    staged: Any
    pairs: Any  # in global memory


@gluon.jit
def _nearest_first(walk, index, cfg: gl.constexpr):
    """The edges descend, so that under a window each row finds its reference in the first tile, on its diagonal."""
    if cfg.block_m <= cfg.block_n:
        index = gl.where(index < walk.edge_count, walk.edge_count - 1 - index, index)
    return tile_start(walk, index, True, cfg)


@gluon.jit
def _queries(shared, MEMBER: gl.constexpr, cfg: gl.constexpr):
    return shared.q[MEMBER * cfg.parts : (MEMBER + 1) * cfg.parts]


@gluon.jit
def _load_queries(shared, count, q, job, cfg: gl.constexpr):
    sources = ()
    for member in gl.static_range(cfg.stack):
        at = job.batch, job.tile * cfg.block_m, job.head + member, 0
        sources += (tiles.Source(q, _queries(shared, member, cfg), at),)
    tiles.fill(shared.q_pipe, claim(shared.q_pipe, count), sources)


@gluon.jit
def _produce(shared, q, k, v, bias, masks, sides, lists, swizzle, queue, band, cfg: gl.constexpr):
    # Narrow heads' jobs are brief, so this asks for the next one while the last values wait for their slot.
    ASKS_EARLY: gl.constexpr = cfg.dim <= 64 and not cfg.listed
    posted, count = pipes.first_count(), pipes.first_count()
    ticket = jobs.next_ticket(queue, gl.program_id(0))
    while ticket < queue.size:
        outer_tiles = gl.cdiv(opaque(sides.outer.size), cfg.block_m)
        batch, stack, tile = locate(ticket, outer_tiles, cfg.heads // cfg.stack, opaque(swizzle), True)
        head = stack * cfg.stack
        kv_head = head // (cfg.heads // cfg.kv_heads)
        walk = jobs.walk_of(lists, batch, head, tile, band, cfg)
        steps = walk.edge_count + walk.full_count
        job = jobs.Job(batch, head, tile, gl.maximum(steps, 1))
        jobs.post(shared.mailbox, posted, job)
        # Queries without keys get one edge tile past the end, which spares the warpgroups a case.
        past_end = gl.cdiv(band.inner_length, cfg.block_n) * cfg.block_n
        following = gl.where(steps > 0, _nearest_first(walk, 0, cfg), past_end)
        for index in range(job.size):
            start, following = following, _nearest_first(walk, index + 1, cfg)
            is_edge, flag_slot = (index < walk.edge_count) | (steps == 0), slot_of(count, _FLAG_SLOTS)
            flags, padding = edges.inspect(is_edge, sides.inner, job, start, masks, band, cfg)
            pipes.put(shared.flags.index(flag_slot), flags)
            pairs.stage(shared.staged, flag_slot, pairs.fetch(shared.pairs, job, start, sides.inner.size, cfg), cfg)
            if cfg.biased:
                biases = bias_row(bias, batch, head, sides.inner.size, cfg) + start
                columns = gl.arange(0, cfg.block_n, pipes.spread(1))
                shared.biases.index(flag_slot).store(gl.load(biases + columns, steps > 0, 0))
            at = batch, start, kv_head, 0
            tiles.fill(shared.k_pipe, claim(shared.k_pipe, count), (tiles.Source(k, shared.k, at),))
            if index == 0:
                _load_queries(shared, posted, q, job, cfg)
            if ASKS_EARLY and index == job.size - 1:
                ticket = jobs.next_ticket(queue, queue.size)
            slot, sources = claim(shared.v_pipe, count), (tiles.Source(v, shared.v, at),)
            if cfg.segmented:
                tiles.fill_and_clear(shared.v_pipe, slot, sources, (), padding, shared.spare_barrier)
            else:
                tiles.fill(shared.v_pipe, slot, sources)
            count += 1
        posted += 1
        if not ASKS_EARLY:
            ticket = jobs.next_ticket(queue, queue.size)
    jobs.post_end(shared.mailbox, posted)


@gluon.jit
def _flags(shared, count):
    return pipes.get(shared.flags.index(slot_of(count, _FLAG_SLOTS)))


@gluon.jit
def _bias(shared, count, cfg: gl.constexpr):
    biases = shared.biases.index(slot_of(count, _FLAG_SLOTS))
    return biases.load(tiles.columns_of(cfg.block_n))[None, :] if cfg.biased else 0.0


@gluon.jit
def _mask_words(shared, count, GROUP: gl.constexpr, cfg: gl.constexpr):
    return pairs.mask_words(shared.pairs, shared.staged, slot_of(count, _FLAG_SLOTS), GROUP * 64, cfg)


@gluon.jit
def _dropped(factors, shared, count, draws, cfg: gl.constexpr):
    of_pairs = pairs.pair_draws(shared.staged, slot_of(count, _FLAG_SLOTS), draws, factors, cfg)
    return pairs.dropped(factors, of_pairs, shared.pairs, cfg)


@gluon.jit
def _visible(products, flags, words, outer, band, scaling, cfg: gl.constexpr):
    """Scores, and the factor that makes them logits. An edge's are scaled before the mask: the scale has any sign."""
    sides, batch, start = outer
    scores, factor = capped(products, scaling, cfg), logit_scale(scaling, cfg)
    if flags >= 0:
        scores = edges.masked_edge(scores * factor, -INF, flags, words, sides, batch, start, band, cfg)
        factor = gl.to_tensor(1.0)
    return scores, factor


@gluon.jit
def _weights(scores, factor, peak, bias, cfg: gl.constexpr):
    return gl.exp2(gl.fma(scores, factor, with_bias(-peak[:, None], bias, cfg)))


@gluon.jit
def _minus_zero():
    """The term that a compiler may drop from a sum."""
    return gl.to_tensor(-(2**31)).to(gl.float32, bitcast=True)


@gluon.jit
def _partial_sums(weights):
    """[64, 8] sums that need no shuffles: columns 8 apart are in one thread."""
    return gl.sum(weights.reshape([64, weights.shape[1] // 8, 8]), 1)


@gluon.jit
def _by_row(column, like):
    return gl.convert_layout(column, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _attend(shared, q_slot, count, steps, outer, draws, band, scaling, GROUP: gl.constexpr, cfg: gl.constexpr):
    """Each turn starts the scores of one tile, and the product of the weights before with their values."""
    values, queries = shared.v[0], _queries(shared, GROUP % cfg.stack, cfg)
    LARGEST: gl.constexpr = _LARGEST_FP16_WEIGHT if values.dtype == gl.float16 else _LARGEST_WEIGHT
    k_slot = acquire(shared.k_pipe, count)
    words = _mask_words(shared, count, GROUP, cfg)
    take_turn(GROUP)
    coming = tiles.start_row_products(queries, q_slot, GROUP // cfg.stack * 64, shared.k, k_slot, cfg.dim)
    give_turn((GROUP + 1) % cfg.groups)
    flags = _flags(shared, count)
    products = warpgroup_mma_wait(0, deps=[coming])
    release(shared.k_pipe, k_slot)
    scores, factor = _visible(products, flags, words, outer, band, scaling, cfg)
    peak = gl.full([64], _NO_REFERENCE, gl.float32, tiles.rows_of(cfg.block_n))
    weights, shrink, peak = against_maximum(scores * factor, _bias(shared, count, cfg), peak, cfg)
    sums, factors, acc = _partial_sums(weights), tiles.as_factors(weights, values), tiles.empty_sum(values)
    factors = _dropped(factors, shared, count, draws, cfg)

    for step in range(1, steps):
        k_slot = acquire(shared.k_pipe, count + step)
        words = _mask_words(shared, count + step, GROUP, cfg)
        take_turn(GROUP)
        coming = tiles.start_row_products(queries, q_slot, GROUP // cfg.stack * 64, shared.k, k_slot, cfg.dim)
        v_slot = acquire(shared.v_pipe, count + step - 1)
        growing = warpgroup_mma(factors, tiles.matrix(values, v_slot), acc, is_async=True)
        give_turn((GROUP + 1) % cfg.groups)
        flags = _flags(shared, count + step)
        products = warpgroup_mma_wait(1, deps=[coming])
        release(shared.k_pipe, k_slot)
        scores, factor = _visible(products, flags, words, outer, band, scaling, cfg)
        # Only some weights fit the registers while the second product runs. The compiler drops what is not chosen.
        is_early = (gl.arange(0, cfg.block_n, tiles.columns_of(cfg.block_n)) & ~6)[None, :] < cfg.early
        weights = _weights(scores, factor, peak, _bias(shared, count + step, cfg), cfg)
        added = _partial_sums(gl.where(is_early, weights, _minus_zero()))
        if cfg.early < cfg.block_n:
            too_large = warp_has_any_above(added, LARGEST)  # this keeps the early sums early
        acquire(shared.v_pipe, count + step - 1)  # long since full, but ptxas would hoist the next wait
        if cfg.early < cfg.block_n:
            acc, factors, peak = warpgroup_mma_wait(0, deps=[growing, factors, peak])
        else:
            acc, factors = warpgroup_mma_wait(0, deps=[growing, factors])
        release(shared.v_pipe, v_slot)
        # Read here, since Triton may put a barrier before it, and only some warps take the branch below.
        bias = _bias(shared, count + step, cfg)
        if cfg.early < cfg.block_n:
            weights = gl.where(is_early, weights, _weights(scores, factor, peak, bias, cfg))
            added += _partial_sums(gl.where(is_early, _minus_zero(), weights))
            too_large |= warp_has_any_above(added, LARGEST)
        else:
            too_large = warp_has_any_above(added, LARGEST)
        factors = tiles.as_factors(weights, values)
        if too_large:
            weights, shrink, peak = against_maximum(scores * factor, bias, peak, cfg)
            added, factors = _partial_sums(weights), opaque_pairs(tiles.as_factors(weights, values))
            sums, acc = sums * _by_row(shrink, sums), acc * _by_row(shrink, acc)
        sums, factors = sums + added, _dropped(factors, shared, count + step, draws, cfg)

    release(shared.q_pipe, q_slot)
    v_slot = acquire(shared.v_pipe, count + steps - 1)
    growing = warpgroup_mma(factors, tiles.matrix(values, v_slot), acc, is_async=True)
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    peak, total = gl.convert_layout(peak, ROWS), gl.convert_layout(gl.sum(sums, 1), ROWS)
    acc, factors = warpgroup_mma_wait(0, deps=[growing, factors])
    release(shared.v_pipe, v_slot)
    return acc, peak, total


@gluon.jit
def _consume(shared, arrays, sides, band, scaling, GROUP: gl.constexpr, cfg: gl.constexpr):
    earlier_out, earlier_lse, sinks, out, lse = arrays
    q_size = sides.outer.size
    received, count = pipes.first_count(), pipes.first_count()
    if cfg.groups == GROUP + 1:
        give_turn(0)
    while jobs.has_arrived(shared.mailbox, received):
        batch, head, tile, steps = jobs.read(shared.mailbox, received)
        start, head = tile * cfg.block_m + GROUP // cfg.stack * 64, head + GROUP % cfg.stack
        row = start + gl.arange(0, 64, tiles.rows_of(cfg.block_n))
        draws = pairs.draws_at(shared.pairs, batch, head, row, q_size, True, cfg)
        q_slot, outer = acquire(shared.q_pipe, received), (sides, batch, start)
        acc, peak, total = _attend(shared, q_slot, count, steps, outer, draws, band, scaling, GROUP, cfg)

        row = start + gl.arange(0, 64, total.type.layout)
        sees_keys, lse_at = (row < band.outer_length) & (total != 0), (batch.to(gl.int64) * cfg.heads + head) * q_size
        acc = tiles.only_rows(acc * boosted(gl.div_rn(1.0, total), shared.pairs.boost, cfg)[:, None], sees_keys)
        row_lse = gl.where(sees_keys, natural_lse(peak, total, cfg), -INF)
        if cfg.continued:
            earlier = tiles.load_rows(earlier_out, batch, head, start, q_size, 0, acc, cfg.heads, cfg.v_dim)
            acc, row_lse = merged(acc, row_lse, earlier, gl.load(earlier_lse + lse_at + row, row < q_size, -INF))
        if cfg.sinks:
            share, row_lse = with_sink(row_lse, load_wide(sinks + head, None))
            acc *= share[:, None]
        if cfg.groups == 4 and acc.shape[1] > 64:  # or the store's shuffles would keep the padding in registers
            acc = gl.where((gl.arange(0, 128, tiles.columns_of(128)) & ~6)[None, :] < cfg.v_dim, acc, 0.0)
        tiles.store_rows(out, batch, head, start, q_size, 0, acc, cfg.heads, cfg.v_dim)
        gl.store(lse + lse_at + row, row_lse, row < q_size)
        received, count = jobs.close(shared.mailbox, received), count + steps
    if GROUP == 0:
        take_turn(0)


@gluon.jit
def forward(
    q, k, v, q_ids, k_ids, lists, bias, scale_array, block_mask, earlier_out, earlier_lse, sinks,
    words, q_draws, k_draws,
    q_size, k_size, q_length, k_length, low, high, list_b, list_h, list_width, mask_b, mask_h, mask_outer, mask_inner,
    swizzle, job_count, queued, scale, softcap, words_b, words_h, words_outer, words_inner, threshold, boost,
    out, lse, counter,
    cfg: gl.constexpr,
):  # fmt: skip
    """A job is `cfg.block_m` queries of `cfg.stack` heads. The arrays mean what they do for the plain kernel."""
    shared = Shared(
        jobs.make_mailbox(cfg.groups), pipes.make_pipe(cfg.outer_stages, cfg.groups),
        pipes.make_pipe(cfg.stages, cfg.groups), pipes.make_pipe(cfg.stages, cfg.groups),
        tiles.buffers(q, cfg.outer_stages, cfg.stack * cfg.parts), tiles.buffers(k, cfg.stages, cfg.parts),
        tiles.buffers(v, cfg.stages, 1),
        pipes.vectors(gl.int32, _FLAG_SLOTS, 1), pipes.vectors(gl.float32, _FLAG_SLOTS, cfg.block_n),
        gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()), pairs.make_staged(_FLAG_SLOTS, cfg),
        pairs.Pairs(words, (words_b, words_h, words_outer, words_inner), q_draws, k_draws, threshold, boost),
    )  # fmt: skip
    band, scaling = Band(q_length, k_length, low, high), read_scaling(scale, scale_array, softcap, cfg)
    results = (earlier_out, earlier_lse, sinks, out, lse)
    sides = edges.Sides(edges.Side(q_ids, q_size), edges.Side(k_ids, k_size))
    masks = edges.BlockMasks(block_mask, mask_b, mask_h, mask_outer, mask_inner)
    queue, listing = jobs.Queue(counter, job_count, queued), jobs.Lists(lists, list_b, list_h, list_width)
    if cfg.groups == 2:
        gl.warp_specialize(
            [
                (_consume, (shared, results, sides, band, scaling, 0, cfg)),
                (_consume, (shared, results, sides, band, scaling, 1, cfg)),
                (_produce, (shared, q, k, v, bias, masks, sides, listing, swizzle, queue, band, cfg)),
            ],
            [4, 1],
            [cfg.registers, cfg.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, results, sides, band, scaling, 0, cfg)),
                (_consume, (shared, results, sides, band, scaling, 1, cfg)),
                (_consume, (shared, results, sides, band, scaling, 2, cfg)),
                (_consume, (shared, results, sides, band, scaling, 3, cfg)),
                (_produce, (shared, q, k, v, bias, masks, sides, listing, swizzle, queue, band, cfg)),
            ],
            [4, 4, 4, 1],
            [cfg.registers, cfg.registers, cfg.registers, cfg.producer_registers],
        )
