"""The backward pass: a job keeps some keys of one key head, and walks over the queries of its group of heads.

Here are the producer and the loop over jobs. `backward_steps.py` has the arithmetic, and `query_sums.py` adds up dQ.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from xkern.kernels.attention.backward import query_terms
from xkern.kernels.attention.dropout import boosted
from xkern.kernels.attention.hopper import backward_steps, edges, jobs, pairs, query_sums
from xkern.kernels.attention.scores import bias_row, read_scaling
from xkern.kernels.attention.traversal import Band, locate, tile_from_end
from xkern.kernels.hopper import pipes, tiles
from xkern.kernels.hopper.instructions import give_turn, opaque
from xkern.kernels.hopper.pipes import acquire, claim, release
from xkern.kernels.numerics import INF


class Shared(NamedTuple):
    mailbox: Any
    outer_pipe: Any  # guards the keys and values
    pipe: Any  # guards a step's queries, output gradients, mask flags, shifts and deltas
    k: Any
    v: Any
    q: Any
    grad: Any
    flags: Any
    shifts: Any
    deltas: Any
    spare_barrier: Any
    exchange: Any  # between the warpgroups
    staged: Any
    pairs: Any  # in global memory


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    grad: Any
    terms: Any
    masks: Any


@gluon.jit
def _load_step(shared, count, inputs, queries, job, start, is_edge, band, cfg: gl.constexpr):
    row = start + gl.arange(0, cfg.block_n, pipes.spread(1))
    shifts, deltas = query_terms(inputs.terms, job.batch.to(gl.int64), job.head, queries.size, cfg)
    shift, delta = gl.load(shifts + row), gl.load(deltas + row)
    flags, padding = edges.inspect(is_edge, queries, job, start, inputs.masks, band, cfg)
    fetched = pairs.fetch(shared.pairs, job, start, queries.size, cfg)
    slot = claim(shared.pipe, count)
    pairs.stage(shared.staged, slot, fetched, cfg)
    pipes.put(shared.flags.index(slot), flags)
    shared.shifts.index(slot).store(shift)
    shared.deltas.index(slot).store(delta)
    at = job.batch, start, job.head, 0
    sources = (tiles.Source(inputs.q, shared.q, at), tiles.Source(inputs.grad, shared.grad, at))
    sees_no_key = padding | ((shift == -INF) & (row < band.inner_length))
    tiles.fill_and_clear(shared.pipe, slot, sources, (), sees_no_key, shared.spare_barrier)


@gluon.jit
def _load_keys(shared, count, inputs, keys, batch, head, start, band, cfg: gl.constexpr):
    at = batch, start, head, 0
    sources = (tiles.Source(inputs.k, shared.k, at), tiles.Source(inputs.v, shared.v, at))
    rows = edges.tokens(keys, batch, start, band.outer_length, cfg.block_m, pipes.spread(1), cfg)
    padding = ~rows.real & (rows.position < band.outer_length)
    slot = claim(shared.outer_pipe, count)
    if cfg.segmented:
        tiles.fill_and_clear(shared.outer_pipe, slot, sources, (), padding, shared.spare_barrier)
    else:
        tiles.fill(shared.outer_pipe, slot, sources)


@gluon.jit
def _produce(shared, inputs, sides, lists, swizzle, splits, queue, band, cfg: gl.constexpr):
    GROUPED: gl.constexpr = cfg.heads // cfg.kv_heads
    posted, count = pipes.first_count(), pipes.first_count()
    ticket = jobs.next_ticket(queue, gl.program_id(0))
    while ticket < queue.size:
        parts, outer_tiles = opaque(splits) if GROUPED > 1 else 1, gl.cdiv(opaque(sides.outer.size), cfg.block_m)
        batch, part, tile = locate(ticket, outer_tiles, cfg.kv_heads * parts, opaque(swizzle), False)
        heads = gl.to_tensor(GROUPED // parts)
        jobs.post(shared.mailbox, posted, jobs.Job(batch, part * heads, tile, heads))
        for member in range(heads):
            job = jobs.read(shared.mailbox, posted)
            walk = jobs.walk_of(lists, job.batch, job.head + member, job.tile, band, cfg)
            steps = walk.edge_count + walk.full_count
            for index in range(gl.maximum(steps, 1)):
                job = jobs.read(shared.mailbox, posted)
                if index < steps:
                    start, is_edge = tile_from_end(walk, index, cfg)
                    # A key past the end has a score of 0, so unmasked its weight is infinite under a very low LSE.
                    is_edge |= (job.tile + 1) * cfg.block_m > band.outer_length
                    one_head = jobs.Job(job.batch, job.head + member, job.tile, steps)
                    _load_step(shared, count, inputs, sides.inner, one_head, start, is_edge, band, cfg)
                    count += 1
                if member + index == 0:  # only now, since this waits for the job before to end
                    first = job.tile * cfg.block_m
                    _load_keys(shared, posted, inputs, sides.outer, job.batch, job.head // GROUPED, first, band, cfg)
        posted += 1
        ticket = jobs.next_ticket(queue, queue.size)
    jobs.post_end(shared.mailbox, posted)


@gluon.jit
def _my_keys(shared, kept, COLUMNS: gl.constexpr, GROUP: gl.constexpr, cfg: gl.constexpr):
    job = jobs.read(shared.mailbox, kept.received)
    start = backward_steps.first_key(job, GROUP, cfg)
    return job, edges.tokens(
        kept.sides.outer, job.batch, start, kept.band.outer_length, 64, tiles.rows_of(COLUMNS), cfg
    )


@gluon.jit
def _store(arrays, shared, kept, parts, factor, DIM: gl.constexpr, GROUP: gl.constexpr, cfg: gl.constexpr):
    GROUPED: gl.constexpr = cfg.heads // cfg.kv_heads
    earlier, result, terms = arrays
    job, keys = _my_keys(shared, kept, parts[0].shape[1], GROUP, cfg)
    size, head, member = kept.sides.outer.size, job.head // GROUPED, job.head % GROUPED
    for part in gl.static_range(len(parts)):
        rows = tiles.only_rows(parts[part] * factor, keys.real)
        if cfg.continued and member == 0:
            rows += tiles.load_rows(earlier, job.batch, head, keys.start, size, part * 64, rows, cfg.kv_heads, DIM)
        if GROUPED > 1 and job.size < GROUPED:
            split = (job.batch * GROUPED + member) // job.size
            tiles.store_rows(terms, split, head, keys.start, size, part * 64, rows, cfg.kv_heads, DIM)
        else:
            tiles.store_rows(result, job.batch, head, keys.start, size, part * 64, rows, cfg.kv_heads, DIM)


@gluon.jit
def _consume(shared, arrays, sides, lists, band, scaling, GROUP: gl.constexpr, cfg: gl.constexpr):
    WIDE: gl.constexpr = cfg.block_m == 64  # then warpgroup 0 makes dV and warpgroup 1 dK, of the same keys
    biases, k_grads, v_grads, bias_grad = arrays
    received, count = pipes.first_count(), pipes.first_count()
    while jobs.has_arrived(shared.mailbox, received):
        k_sums, v_sum, first = tiles.empty_sums(shared.k), tiles.empty_sum(shared.v[0]), count
        acquire(shared.outer_pipe, received)
        if not WIDE and GROUP == 1:
            give_turn(0)
        unbiased = backward_steps.Kept(received, sides, band, scaling, gl.to_tensor(0.0), gl.to_tensor(0))
        for member in range(jobs.head_count(jobs.read(shared.mailbox, received), cfg)):
            job, keys = _my_keys(shared, unbiased, cfg.block_n, GROUP, cfg)
            walk = jobs.walk_of(lists, job.batch, job.head + member, job.tile, band, cfg)
            row = bias_row(biases, job.batch.to(gl.int64), job.head + member, sides.outer.size, cfg)
            bias = gl.load(row + keys.position)[:, None] if cfg.biased else unbiased.bias
            draws = pairs.draws_at(shared.pairs, job.batch, job.head, keys.position, sides.outer.size, False, cfg)
            kept = backward_steps.Kept(received, sides, band, scaling, bias, draws)
            bias_sum = gl.zeros([64], gl.float32, tiles.rows_of(cfg.block_n))
            steps = walk.edge_count + walk.full_count
            if WIDE:
                for step in range(steps):
                    if GROUP == 0:
                        v_sum = backward_steps.value_step(v_sum, shared, count + step, kept, cfg)
                    else:
                        k_sums, bias_sum = backward_steps.key_step(k_sums, bias_sum, shared, count + step, kept, cfg)
            elif steps > 0:
                sums = (k_sums, v_sum, bias_sum)
                k_sums, v_sum, bias_sum = backward_steps.walk(sums, shared, count, steps, first, kept, GROUP, cfg)
            count += steps
            if cfg.biased and (not WIDE or GROUP == 1):
                job, keys = _my_keys(shared, unbiased, cfg.block_n, GROUP, cfg)
                at = (job.batch.to(gl.int64) * sides.outer.size + keys.position) * cfg.heads + job.head + member
                gl.store(bias_grad + at, gl.where(keys.real, bias_sum, 0.0), keys.position < sides.outer.size)
        if not WIDE and GROUP == 0:
            backward_steps.catch_up(shared, count, first, cfg)
        release(shared.outer_pipe, 0)
        if not WIDE or GROUP == 0:
            _store(v_grads, shared, unbiased, (v_sum,), boosted(1.0, shared.pairs.boost, cfg), cfg.v_dim, GROUP, cfg)
        if not WIDE or GROUP == 1:
            _store(k_grads, shared, unbiased, k_sums, scaling.scale, cfg.dim, GROUP, cfg)
        received = jobs.close(shared.mailbox, received)


@gluon.jit
def backward(
    q, k, v, q_ids, k_ids, lists, bias, scale_array, block_mask, grad, terms, earlier_q, earlier_k, earlier_v,  # noqa: ARG001
    words, q_draws, k_draws,
    q_size, k_size, q_length, k_length, low, high, list_b, list_h, list_width, mask_b, mask_h, mask_outer, mask_inner,
    swizzle, splits, job_count, queued, scale, softcap, words_b, words_h, words_outer, words_inner, threshold, boost,
    q_sums, k_grad, v_grad, k_parts, v_parts, bias_grad, counters,
    cfg: gl.constexpr,
):  # fmt: skip
    """With `cfg.wants_queries`, this adds to `q_sums`, which is the memory of `earlier_q` unless `cfg.fresh`.

    With `cfg.continued`, dK and dV include the fp32 `earlier_k` and `earlier_v`. If several jobs split a group of
    heads, they write fp32 terms [B, splits, k_size, Hkv, D] to `k_parts` and `v_parts` in their place.
    """
    shared = Shared(
        jobs.make_mailbox(4 if cfg.wants_queries else 2), pipes.make_pipe(1, 2), pipes.make_pipe(cfg.stages, 2),
        tiles.buffers(k, 1, cfg.parts), tiles.buffers(v, 1, 1),
        tiles.buffers(q, cfg.stages, cfg.parts), tiles.buffers(grad, cfg.stages, 1),
        pipes.vectors(gl.int32, cfg.stages, 1),
        pipes.vectors(gl.float32, cfg.stages, cfg.block_n), pipes.vectors(gl.float32, cfg.stages, cfg.block_n),
        gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()),
        backward_steps.make_exchange(q, q_sums, cfg), pairs.make_staged(cfg.stages, cfg),
        pairs.Pairs(words, (words_b, words_h, words_outer, words_inner), q_draws, k_draws, threshold, boost),
    )  # fmt: skip
    band, scaling = Band(k_length, q_length, -high, -low), read_scaling(scale, scale_array, softcap, cfg)
    results = (bias, (earlier_k, k_grad, k_parts), (earlier_v, v_grad, v_parts), bias_grad)
    inputs = Inputs(q, k, v, grad, terms, edges.BlockMasks(block_mask, mask_b, mask_h, mask_outer, mask_inner))
    sides = edges.Sides(edges.Side(k_ids, k_size), edges.Side(q_ids, q_size))
    queue, listing = jobs.Queue(counters, job_count, queued), jobs.Lists(lists, list_b, list_h, list_width)
    if cfg.wants_queries:
        mailbox, staging, states = shared.mailbox, shared.exchange.staging, counters + 1
        gl.warp_specialize(
            [
                (_consume, (shared, results, sides, listing, band, scaling, 0, cfg)),
                (_consume, (shared, results, sides, listing, band, scaling, 1, cfg)),
                (_produce, (shared, inputs, sides, listing, swizzle, splits, queue, band, cfg)),
                (query_sums.add_up, (mailbox, staging[0], q_sums, states, q_size, listing, band, 0, cfg)),
                (query_sums.add_up, (mailbox, staging[1], q_sums, states, q_size, listing, band, 1, cfg)),
            ],
            [4, 1, 1, 1],
            [cfg.registers, cfg.producer_registers, cfg.producer_registers, cfg.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, results, sides, listing, band, scaling, 0, cfg)),
                (_consume, (shared, results, sides, listing, band, scaling, 1, cfg)),
                (_produce, (shared, inputs, sides, listing, swizzle, splits, queue, band, cfg)),
            ],
            [4, 1],
            [cfg.registers, cfg.producer_registers],
        )
