"""`linear/gradients.py` for a scalar decay, the norms included. A job is one chunk of one key head.

Of `sums`, the warpgroup for dQ writes the first term, that for dK the next two, and that for the pairs three more.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from xkern.kernels.hopper import pipes, tiles
from xkern.kernels.hopper.pipes import acquire, claim, publish, release
from xkern.kernels.hopper.tiles import Source, matrix, start_row_products
from xkern.kernels.linear.chunks import BETA, HIGH, K_IN, K_NORM, K_OUT, LOW, Q_IN, Q_NORM
from xkern.kernels.linear.decay import decay_between
from xkern.kernels.linear.hopper import loads

_TERMS = gl.constexpr(6)


class Arrays(NamedTuple):
    """As descriptors, or as their buffers."""

    q: Any
    k: Any
    factors: Any
    grad: Any
    updates: Any
    v_grad: Any
    states: Any
    state_grads: Any


class Shared(NamedTuple):
    key_pipe: Any  # guards q and k
    row_pipe: Any  # guards the factors, the updates, and the gradients of the output and of v
    state_pipe: Any
    pair_pipe: Any  # guards the gradients of P and A
    buffers: Any
    p_grad: Any
    a_grad: Any
    spare_barrier: Any


class Job(NamedTuple):
    batch: Any
    number: Any
    key_head: Any
    chunks: Any


@gluon.jit
def _job(ticket, size, cfg: gl.constexpr):
    chunks = gl.cdiv(size, cfg.chunk)
    return Job(ticket // cfg.key_heads // chunks, ticket // cfg.key_heads % chunks, ticket % cfg.key_heads, chunks)


@gluon.jit
def _head(job, member, cfg: gl.constexpr):
    """And its chunk's number among all."""
    head = job.key_head * (cfg.heads // cfg.key_heads) + member
    return head, (job.batch * cfg.heads + head) * job.chunks + job.number


@gluon.jit
def _produce(shared, arrays, marks, size, jobs, cfg: gl.constexpr):
    buffers, done, count = shared.buffers, pipes.first_count(), pipes.first_count()
    for ticket in range(gl.program_id(0), jobs, gl.num_programs(0)):
        job = _job(ticket, size, cfg)
        start, padding = loads.padding_of(marks, job.batch, job.number, size, cfg)
        for member in range(cfg.heads // cfg.key_heads):
            head, index = _head(job, member, cfg)
            at, at_chunk = (job.batch, start, head, 0), (index, 0, 0, 0)
            others = Source(arrays.factors, buffers.factors, at_chunk), Source(arrays.updates, buffers.updates, at)
            if cfg.delta:
                others += (Source(arrays.v_grad, buffers.v_grad, at),)
            grads = (Source(arrays.grad, buffers.grad, at),)
            loads.fill(shared.row_pipe, count, grads, others, padding, shared.spare_barrier, cfg)
            states = Source(arrays.states, buffers.states, at_chunk)
            state_grads = Source(arrays.state_grads, buffers.state_grads, at_chunk)
            tiles.fill(shared.state_pipe, claim(shared.state_pipe, count), (states, state_grads))
            if member == 0:  # only now, since this waits for the job before to end
                at_keys = job.batch, start, job.key_head, 0
                keys = Source(arrays.q, buffers.q, at_keys), Source(arrays.k, buffers.k, at_keys)
                loads.fill(shared.key_pipe, done, keys, (), padding, shared.spare_barrier, cfg)
            count += 1
        done += 1


@gluon.jit
def _keys(shared, done):
    acquire(shared.key_pipe, done)
    return pipes.only_slot(done)


@gluon.jit
def _by_row(shared, slot, ROW: gl.constexpr):
    return tiles.vector(shared.buffers.factors[0], slot, ROW).load(tiles.rows_of(64))


@gluon.jit
def _by_column(shared, slot, ROW: gl.constexpr):
    return tiles.vector(shared.buffers.factors[0], slot, ROW).load(tiles.columns_of(64))[None, :]


@gluon.jit
def _store_term(sums, job, member, TERM: gl.constexpr, values, cfg: gl.constexpr):
    if cfg.delta if TERM % 3 == 2 else cfg.decays:
        first = sums + (_head(job, member, cfg)[1].to(gl.int64) * _TERMS + TERM) * 64
        gl.store(first + gl.arange(0, 64, values.type.layout), values)


@gluon.jit
def _for_pairs(shared, sums, size, jobs, scale, cfg: gl.constexpr):
    """The gradients of P and A, for the other two warpgroups. The pairs' terms cancel before those are rounded."""
    buffers, done, count = shared.buffers, pipes.first_count(), pipes.first_count()
    row, column = gl.arange(0, 64, tiles.rows_of(64))[:, None], gl.arange(0, 64, tiles.columns_of(64))[None, :]
    for ticket in range(gl.program_id(0), jobs, gl.num_programs(0)):
        for member in range(cfg.heads // cfg.key_heads):
            slot, only = acquire(shared.row_pipe, count), _keys(shared, done)
            coming = start_row_products(buffers.grad, slot, 0, buffers.updates, slot)
            products = start_row_products(buffers.q, only, 0, buffers.k, only)
            high, low = _by_row(shared, slot, HIGH)[:, None], _by_row(shared, slot, LOW)[:, None]
            weight = decay_between(high, low, _by_column(shared, slot, HIGH), _by_column(shared, slot, LOW))
            weight = gl.where(row >= column, weight * _by_column(shared, slot, K_NORM), 0.0)
            grads, products = warpgroup_mma_wait(0, deps=[coming, products])
            grads *= weight * (_by_row(shared, slot, Q_NORM) * scale)[:, None]
            terms = grads * products
            own, terms = gl.sum(gl.where(row == column, terms, 0.0), 1), gl.where(row == column, 0.0, terms)
            claim(shared.pair_pipe, count)
            matrix(shared.p_grad, only).store((grads * _by_column(shared, slot, BETA)).to(gl.bfloat16))
            if cfg.delta:
                coming = start_row_products(buffers.v_grad, slot, 0, buffers.updates, slot)
                products = start_row_products(buffers.k, only, 0, buffers.k, only)
                grads, products = warpgroup_mma_wait(0, deps=[coming, products])
                grads = gl.where(row == column, 0.0, grads * weight * -_by_row(shared, slot, K_NORM)[:, None])
                terms = gl.fma(grads, products, terms)
                matrix(shared.a_grad, only).store((grads * _by_column(shared, slot, BETA)).to(gl.bfloat16))
            fence_async_shared()
            publish(shared.pair_pipe, 0)
            taken, strength = gl.sum(terms * _by_column(shared, slot, BETA), 1), _by_row(shared, slot, BETA)
            release(shared.row_pipe, slot)
            given, job = gl.convert_layout(gl.sum(terms, 0), tiles.rows_of(64)), _job(ticket, size, cfg)
            _store_term(sums, job, member, 3, taken - given * strength, cfg)
            _store_term(sums, job, member, 4, gl.zeros_like(own), cfg)
            _store_term(sums, job, member, 5, given + own, cfg)
            count += 1
        release(shared.key_pipe, 0)
        done += 1


@gluon.jit
def _part(buffer, slot, PART: gl.constexpr):
    """64 of the keys' channels. The sums for dQ and dK are in such parts too, so that a term takes few registers."""
    return matrix(buffer[0], slot).slice(PART * 64, 64, 1)


@gluon.jit
def _wide_part(buffer, slot, PART: gl.constexpr):
    return _part(buffer, slot, PART).load(tiles.product_layout(64)).to(gl.float32)


@gluon.jit
def _no_sums(cfg: gl.constexpr):
    sums = ()
    for _ in gl.static_range(cfg.key_width // 64):
        sums += (tiles.zero_product(64),)
    return sums


@gluon.jit
def _add_state_term(totals, rows, slot, states, state_slot, factor, keys, shared, done):
    """Adds `factor * rows @ states`. Without the factor, it also gives each row's product with its row of `keys`."""
    sums, dots = (), gl.zeros_like(factor)
    for part in gl.static_range(len(totals)):
        left, right = matrix(rows[0], slot), _part(states, state_slot, part)
        term = warpgroup_mma(left, right, tiles.zero_product(64), use_acc=False)
        sums += ((gl.fma(term, factor[:, None], totals[part])),)
        dots = dots + gl.sum(term * _wide_part(keys, _keys(shared, done), part), 1)
    return sums, dots


@gluon.jit
def _start_adding(totals, left, keys, only):
    growing = ()
    for part in gl.static_range(len(totals)):
        growing += (warpgroup_mma(left, _part(keys, only, part), totals[part], is_async=True),)
    return growing


@gluon.jit
def _added(growing):
    totals = warpgroup_mma_wait(0, deps=growing)
    return totals if len(growing) > 1 else (totals,)


@gluon.jit
def _state_dot(buffers, slot, cfg: gl.constexpr):
    """Of the chunk's first state with the gradient of its last."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    states, grads = matrix(buffers.states[0], slot), matrix(buffers.state_grads[0], slot)
    ROWS: gl.constexpr = states.shape[0]
    total = gl.zeros([16, cfg.key_width], gl.float32, LAYOUT)
    for first in gl.static_range(0, ROWS, 16):
        state = states.slice(first, 16).load(LAYOUT).to(gl.float32)
        total = gl.fma(state, grads.slice(first, 16).load(LAYOUT).to(gl.float32), total)
    return gl.sum(gl.sum(total, 1), 0)


@gluon.jit
def _store(result, totals, norm, shared, keys, only, job, size, cfg: gl.constexpr):
    if cfg.normalize:
        dots, projected = gl.zeros_like(norm), ()
        for part in gl.static_range(len(totals)):
            dots += gl.sum(totals[part] * _wide_part(keys, only, part), 1)
        for part in gl.static_range(len(totals)):
            projected += (gl.fma(_wide_part(keys, only, part), -(norm * norm * dots)[:, None], totals[part]),)
        totals = projected
    release(shared.key_pipe, only)
    for part in gl.static_range(len(totals)):
        start, rows = job.number * 64, totals[part]
        tiles.store_rows(result, job.batch, job.key_head, start, size, part * 64, rows, cfg.key_heads, cfg.dim)


@gluon.jit
def _for_queries(shared, q_grad, wholes, sums, size, jobs, cfg: gl.constexpr):
    buffers, done, count = shared.buffers, pipes.first_count(), pipes.first_count()
    token = gl.arange(0, 64, tiles.rows_of(64))
    for ticket in range(gl.program_id(0), jobs, gl.num_programs(0)):
        totals, norm = _no_sums(cfg), token * 0.0
        for member in range(cfg.heads // cfg.key_heads):
            job = _job(ticket, size, cfg)
            whole = gl.load(wholes + _head(job, member, cfg)[1].to(gl.int64) * cfg.key_width)
            state_slot, slot = (
                acquire(shared.state_pipe, count) + pipes.only_slot(count),
                acquire(shared.row_pipe, count),
            )
            kept = _state_dot(buffers, state_slot, cfg) * whole if cfg.decays else 0.0
            factor, norm, only = _by_row(shared, slot, Q_IN), _by_row(shared, slot, Q_NORM), pipes.only_slot(count)
            totals, read = _add_state_term(
                totals, buffers.grad, slot, buffers.states, state_slot, factor, buffers.q, shared, done
            )
            read *= factor
            if cfg.delta and cfg.decays:
                factor = _by_row(shared, slot, K_IN)
                erased = _add_state_term(
                    totals, buffers.v_grad, slot, buffers.states, state_slot, factor, buffers.k, shared, done
                )[1]
                read -= erased * factor
            release(shared.state_pipe, state_slot)
            release(shared.row_pipe, slot)
            _store_term(sums, job, member, 0, read + gl.where(token == 63, kept, 0.0), cfg)
            acquire(shared.pair_pipe, count)
            totals = _added(_start_adding(totals, matrix(shared.p_grad, only), buffers.k, only))
            release(shared.pair_pipe, only)
            count += 1
        _store(q_grad, totals, norm, shared, buffers.q, _keys(shared, done), _job(ticket, size, cfg), size, cfg)
        done += 1


@gluon.jit
def _for_keys(shared, k_grad, sums, size, jobs, cfg: gl.constexpr):
    buffers, done, count = shared.buffers, pipes.first_count(), pipes.first_count()
    for ticket in range(gl.program_id(0), jobs, gl.num_programs(0)):
        totals, norm = _no_sums(cfg), gl.zeros([64], gl.float32, tiles.rows_of(64))
        for member in range(cfg.heads // cfg.key_heads):
            state_slot, slot = (
                acquire(shared.state_pipe, count) + pipes.only_slot(count),
                acquire(shared.row_pipe, count),
            )
            factor, strength, only = _by_row(shared, slot, K_OUT), _by_row(shared, slot, BETA), pipes.only_slot(count)
            totals, written = _add_state_term(
                totals,
                buffers.updates,
                slot,
                buffers.state_grads,
                state_slot,
                factor * strength,
                buffers.k,
                shared,
                done,
            )
            norm = _by_row(shared, slot, K_NORM)
            if cfg.delta:  # as a term of its own, this would spill
                rows = matrix(buffers.v_grad[0], slot)
                rows = rows.load(tiles.product_layout(rows.shape[1])).to(gl.float32)
                into = gl.convert_layout(_by_row(shared, slot, K_IN), tiles.rows_of(rows.shape[1]))
                left = tiles.as_left(rows * -into[:, None], 64)
                totals = _added(_start_adding(totals, left, buffers.states, state_slot))
            release(shared.state_pipe, state_slot)
            release(shared.row_pipe, slot)
            job = _job(ticket, size, cfg)
            _store_term(sums, job, member, 1, written * factor * strength, cfg)
            _store_term(sums, job, member, 2, written * factor, cfg)
            acquire(shared.pair_pipe, count)
            growing = _start_adding(totals, matrix(shared.p_grad, only).permute([1, 0]), buffers.q, only)
            if cfg.delta:
                growing = _start_adding(growing, matrix(shared.a_grad, only), buffers.k, only)
                growing = _start_adding(growing, matrix(shared.a_grad, only).permute([1, 0]), buffers.k, only)
            totals = _added(growing)
            release(shared.pair_pipe, only)
            count += 1
        _store(k_grad, totals, norm, shared, buffers.k, _keys(shared, done), _job(ticket, size, cfg), size, cfg)
        done += 1


@gluon.jit
def gradients(
    q, k, marks, factors, wholes, grad, states, state_grads, updates, v_grad,
    size, jobs, scale,
    q_grad, k_grad, sums,
    cfg: gl.constexpr,
):  # fmt: skip
    STATE_SLOTS: gl.constexpr = 1 if cfg.v_dim > 64 and cfg.key_width > 64 else 2
    PAIRS: gl.constexpr = gl.NVMMASharedLayout(128, 16, 4)
    buffers = Arrays(
        tiles.buffers(q, 1, 1), tiles.buffers(k, 1, 1), tiles.buffers(factors, 2, 1),
        tiles.buffers(grad, 2, 1), tiles.buffers(updates, 2, 1), tiles.buffers(v_grad, 2, 1),
        tiles.buffers(states, STATE_SLOTS, 1), tiles.buffers(state_grads, STATE_SLOTS, 1),
    )  # fmt: skip
    shared = Shared(
        pipes.make_pipe(1, 3), pipes.make_pipe(2, 3), pipes.make_pipe(STATE_SLOTS, 2), pipes.make_pipe(1, 2), buffers,
        gl.allocate_shared_memory(gl.bfloat16, [1, 1, 64, 1, 64], PAIRS),
        gl.allocate_shared_memory(gl.bfloat16, [1, 1, 64, 1, 64], PAIRS),
        gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()),
    )  # fmt: skip
    arrays = Arrays(q, k, factors, grad, updates, v_grad, states, state_grads)
    gl.warp_specialize(
        [
            (_for_pairs, (shared, sums, size, jobs, scale, cfg)),
            (_for_queries, (shared, q_grad, wholes, sums, size, jobs, cfg)),
            (_for_keys, (shared, k_grad, sums, size, jobs, cfg)),
            (_produce, (shared, arrays, marks, size, jobs, cfg)),
        ],
        [4, 4, 1],
        [160, 160, 24],
    )
