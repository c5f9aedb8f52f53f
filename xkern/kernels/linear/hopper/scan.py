"""The two walks of `linear/scan.py`. Everything here is transposed: a tile's rows are 64 channels of the values."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from xkern.kernels.hopper import pipes, tiles
from xkern.kernels.hopper.instructions import sync_warps, tma_store
from xkern.kernels.hopper.tiles import Source, matrix
from xkern.kernels.linear.chunks import BETA, K_IN, K_OUT, Q_IN
from xkern.kernels.linear.hopper import loads
from xkern.kernels.linear.scan import segment_of

_PRODUCER_REGISTERS = gl.constexpr(40)


class Arrays(NamedTuple):
    """What a step reads, as descriptors or as their buffers. Backward, `v` is the output's gradient."""

    q: Any
    k_in: Any
    k_out: Any
    v: Any
    p: Any
    t: Any
    factors: Any
    wholes: Any


class Walk(NamedTuple):
    place: Any  # among the first and last states
    column: Any
    batch: Any
    head: Any
    base: Any
    start: Any
    end: Any
    size: Any


@gluon.jit
def _walk_of(program, size, sequences, span, cfg: gl.constexpr):
    BLOCKS: gl.constexpr = (cfg.v_dim + 63) // 64
    place = program // BLOCKS
    batch, head, base, start, end = segment_of(place, sequences, span, size, cfg)
    return Walk(place, program % BLOCKS * 64, batch, head, base, start, end, size)


@gluon.jit
def _buffers(arrays, READS: gl.constexpr, VALUES: gl.constexpr, cfg: gl.constexpr):
    """The keys' stand in for those that are not read."""
    keys = tiles.buffers(arrays.k_out, cfg.stages, 1)
    return Arrays(
        tiles.buffers(arrays.q, cfg.stages, 1) if READS else keys,
        tiles.buffers(arrays.k_in, cfg.stages, 1) if cfg.by_channel else keys,
        keys,
        tiles.buffers(arrays.v, cfg.stages, 1) if VALUES else keys,
        tiles.buffers(arrays.p, cfg.stages, 1) if READS else keys,
        tiles.buffers(arrays.t, cfg.stages, 1) if cfg.delta else keys,
        tiles.buffers(arrays.factors, cfg.stages, 1),
        tiles.buffers(arrays.wholes, cfg.stages, 1),
    )


@gluon.jit
def _produce(
    pipe, buffers, spare_barrier, arrays, marks, walk,
    READS: gl.constexpr, VALUES: gl.constexpr, BACKWARDS: gl.constexpr, cfg: gl.constexpr,
):  # fmt: skip
    key_head = walk.head if cfg.by_channel else walk.head // (cfg.heads // cfg.key_heads)
    for turn in range(walk.end - walk.start):
        number = walk.end - 1 - turn if BACKWARDS else walk.start + turn
        start, padding = loads.padding_of(marks, walk.batch, number, walk.size, cfg)
        at_keys, at_chunk = (walk.batch, start, key_head, 0), (walk.base + number, 0, 0, 0)
        of_tokens = (Source(arrays.k_out, buffers.k_out, at_keys),)
        others = Source(arrays.factors, buffers.factors, at_chunk), Source(arrays.wholes, buffers.wholes, at_chunk)
        if cfg.by_channel:
            others += (Source(arrays.k_in, buffers.k_in, at_keys),)
        if cfg.delta:
            others += (Source(arrays.t, buffers.t, at_chunk),)
        if VALUES:
            of_tokens += (Source(arrays.v, buffers.v, (walk.batch, start, walk.head, walk.column)),)
        if READS:
            of_tokens += (Source(arrays.q, buffers.q, at_keys),)
            others += (Source(arrays.p, buffers.p, at_chunk),)
        loads.fill(pipe, gl.cast(turn, gl.uint32), of_tokens, others, padding, spare_barrier, cfg)


@gluon.jit
def _state_tile(states, walk, cfg: gl.constexpr):
    column = walk.column + gl.arange(0, 64, tiles.rows_of(cfg.key_width))[:, None]
    channel = gl.arange(0, cfg.key_width, tiles.columns_of(cfg.key_width))[None, :]
    at = states + walk.place.to(gl.int64) * (cfg.dim * cfg.v_dim) + (channel * cfg.v_dim + column)
    return at, (channel < cfg.dim) & (column < cfg.v_dim), channel == column


@gluon.jit
def _starting_state(given, walk, GIVEN: gl.constexpr, IDENTITY: gl.constexpr, cfg: gl.constexpr):
    at, inside, on_diagonal = _state_tile(given, walk, cfg)
    return gl.load(at, inside, 0.0) if GIVEN else gl.where(on_diagonal & IDENTITY, 1.0, 0.0)


@gluon.jit
def _store_state(states, state, walk, cfg: gl.constexpr):
    at, inside, _ = _state_tile(states, walk, cfg)
    gl.store(at, state, inside)


@gluon.jit
def _factor(buffers, slot, ROW: gl.constexpr, cfg: gl.constexpr):
    factor = tiles.vector(buffers.factors[0], slot, ROW).load(tiles.columns_of(64))
    if ROW == K_OUT and cfg.delta:
        factor *= tiles.vector(buffers.factors[0], slot, BETA).load(tiles.columns_of(64))
    return factor[None, :]


@gluon.jit
def _decayed(state, buffers, slot, cfg: gl.constexpr):
    whole = tiles.vector(buffers.wholes[0], slot, 0)
    if cfg.by_channel:
        state *= whole.load(tiles.columns_of(cfg.key_width))[None, :]
    else:
        state *= gl.max(whole.slice(0, 1).load(pipes.spread(4)), 0)
    return state


@gluon.jit
def _start_with_rows(left, buffer, slot):
    """With each token's row of a tile."""
    return warpgroup_mma(
        left, matrix(buffer[0], slot).permute([1, 0]), tiles.zero_product(64), use_acc=False, is_async=True
    )


@gluon.jit
def _send(results, staging, rows, start, state, number, walk, KEEPS: gl.constexpr):
    """Stores the tokens' `rows` from `start`, and the first state of chunk `number` if it KEEPS them."""
    tma.store_wait(0)
    sync_warps()
    matrix(staging[0], 0).permute([1, 0]).store(rows)
    if KEEPS:
        matrix(staging[1], 0).store(state)
    fence_async_shared()
    sync_warps()
    tma_store(results[0], [walk.batch, start, walk.head, walk.column], staging[0].index(0))
    if KEEPS:
        tma_store(results[1], [walk.base + number, walk.column, 0, 0], staging[1].index(0))


@gluon.jit
def _walk_forward(
    pipe, buffers, first, last, results, staging, walk,
    GIVEN: gl.constexpr, VALUES: gl.constexpr, OUTPUT: gl.constexpr, KEEPS: gl.constexpr, cfg: gl.constexpr,
):  # fmt: skip
    """A step's rows are stored under the next step's first products. The first step stores some past the end."""
    state = _starting_state(first, walk, GIVEN, not VALUES, cfg)
    rows, start = tiles.zero_product(64).to(gl.bfloat16), walk.size
    for number in range(walk.start, walk.end):
        rounded = state.to(gl.bfloat16)
        left, slot = tiles.as_left(rounded, 64), pipes.acquire(pipe, (number - walk.start).to(gl.uint32))
        if cfg.delta:
            coming = _start_with_rows(left, buffers.k_in, slot)
        if OUTPUT:
            coming_out = _start_with_rows(left, buffers.q, slot)
        if OUTPUT or KEEPS:
            _send(results, staging, rows, start, rounded, number, walk, KEEPS)
        state, u = _decayed(state, buffers, slot, cfg), tiles.zero_product(64)
        if VALUES:
            u = matrix(buffers.v[0], slot).permute([1, 0]).load(tiles.product_layout(64)).to(gl.float32)
        if cfg.delta:
            factor = _factor(buffers, slot, K_IN, cfg)
            residual = tiles.as_left(gl.fma(warpgroup_mma_wait(1 if OUTPUT else 0, deps=[coming]), -factor, u), 64)
            coming = _start_with_rows(residual, buffers.t, slot)
        factor = _factor(buffers, slot, K_OUT, cfg)
        if cfg.delta and OUTPUT:
            u, out, left, residual = warpgroup_mma_wait(0, deps=[coming, coming_out, left, residual])
        elif cfg.delta:
            u, residual = warpgroup_mma_wait(0, deps=[coming, residual])
        elif OUTPUT:
            out, left = warpgroup_mma_wait(0, deps=[coming_out, left])
        written = tiles.as_left(u * factor, cfg.key_width)
        growing = warpgroup_mma(written, matrix(buffers.k_out[0], slot), state, is_async=True)
        rows, start = u.to(gl.bfloat16), number * cfg.chunk
        if OUTPUT:
            updates, out = tiles.as_left(rows, 64), out * _factor(buffers, slot, Q_IN, cfg)
            coming_out = warpgroup_mma(updates, matrix(buffers.p[0], slot).permute([1, 0]), out, is_async=True)
            state, out, written, updates = warpgroup_mma_wait(0, deps=[growing, coming_out, written, updates])
            rows = out.to(gl.bfloat16)
        else:
            state, written = warpgroup_mma_wait(0, deps=[growing, written])
        pipes.release(pipe, slot)
    if OUTPUT or KEEPS:
        _send(results, staging, rows, start, state, 0, walk, False)
        tma.store_wait(0)
    _store_state(last, state, walk, cfg)


@gluon.jit
def _walk_back(
    pipe, buffers, last, first, results, staging, walk, GIVEN: gl.constexpr, KEEPS: gl.constexpr, cfg: gl.constexpr
):
    state = _starting_state(last, walk, GIVEN, False, cfg)
    rows, start = tiles.zero_product(64).to(gl.bfloat16), walk.size
    for turn in range(walk.end - walk.start):
        number, rounded = walk.end - 1 - turn, state.to(gl.bfloat16)
        left, slot = tiles.as_left(rounded, 64), pipes.acquire(pipe, gl.cast(turn, gl.uint32))
        grads = matrix(buffers.v[0], slot).permute([1, 0])
        if cfg.delta or KEEPS:
            coming = _start_with_rows(left, buffers.k_out, slot)
            own = warpgroup_mma(grads, matrix(buffers.p[0], slot), tiles.zero_product(64), use_acc=False, is_async=True)
        if KEEPS:
            _send(results, staging, rows, start, rounded, number, walk, True)
        state = _decayed(state, buffers, slot, cfg)
        read = grads.load(tiles.product_layout(64)).to(gl.float32) * _factor(buffers, slot, Q_IN, cfg)
        read = tiles.as_left(read, cfg.key_width)
        if cfg.delta or KEEPS:
            u, own, left = warpgroup_mma_wait(0, deps=[coming, own, left])
            rows, start = gl.fma(u, _factor(buffers, slot, K_OUT, cfg), own).to(gl.bfloat16), number * cfg.chunk
        if cfg.delta:
            u_grad = tiles.as_left(rows, 64)
            coming = warpgroup_mma(
                u_grad, matrix(buffers.t[0], slot), tiles.zero_product(64), use_acc=False, is_async=True
            )
        growing = warpgroup_mma(read, matrix(buffers.q[0], slot), state, is_async=True)
        if cfg.delta:
            factor = _factor(buffers, slot, K_IN, cfg)
            u, u_grad = warpgroup_mma_wait(1, deps=[coming, u_grad])
            erased, rows = tiles.as_left(u * -factor, cfg.key_width), u.to(gl.bfloat16)
            growing = warpgroup_mma(erased, matrix(buffers.k_in[0], slot), growing, is_async=True)
            state, read, erased = warpgroup_mma_wait(0, deps=[growing, read, erased])
        else:
            state, read = warpgroup_mma_wait(0, deps=[growing, read])
        pipes.release(pipe, slot)
    if KEEPS:
        _send(results, staging, rows, start, state, 0, walk, False)
        tma.store_wait(0)
    _store_state(first, state, walk, cfg)


@gluon.jit
def _staging(results, COUNT: gl.constexpr):
    staging = ()
    for result in gl.static_range(COUNT):
        staging += tiles.buffers(results[result], 1, 1)
    return staging


@gluon.jit
def _forward(
    arrays, marks, first, last, results, walk,
    GIVEN: gl.constexpr, VALUES: gl.constexpr, OUTPUT: gl.constexpr, KEEPS: gl.constexpr, cfg: gl.constexpr,
):  # fmt: skip
    pipe, buffers = pipes.make_pipe(cfg.stages, 1), _buffers(arrays, OUTPUT, VALUES, cfg)
    spare_barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    staging = _staging(results, 2 if KEEPS else 1 if OUTPUT else 0)
    gl.warp_specialize(
        [
            (_walk_forward, (pipe, buffers, first, last, results, staging, walk, GIVEN, VALUES, OUTPUT, KEEPS, cfg)),
            (_produce, (pipe, buffers, spare_barrier, arrays, marks, walk, OUTPUT, VALUES, False, cfg)),
        ],
        [1],
        [_PRODUCER_REGISTERS],
    )


@gluon.jit
def _backward(arrays, marks, last, first, results, walk, GIVEN: gl.constexpr, KEEPS: gl.constexpr, cfg: gl.constexpr):
    pipe, buffers = pipes.make_pipe(cfg.stages, 1), _buffers(arrays, True, True, cfg)
    spare_barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    staging = _staging(results, 2 if KEEPS else 0)
    gl.warp_specialize(
        [
            (_walk_back, (pipe, buffers, last, first, results, staging, walk, GIVEN, KEEPS, cfg)),
            (_produce, (pipe, buffers, spare_barrier, arrays, marks, walk, True, True, True, cfg)),
        ],
        [1],
        [_PRODUCER_REGISTERS],
    )


@gluon.jit
def forward(
    q, k_in, k_out, marks, p, t, factors, wholes, v, first,
    size, sequences, span,
    last, out,
    GIVEN: gl.constexpr, VALUES: gl.constexpr, OUTPUT: gl.constexpr, cfg: gl.constexpr,
):  # fmt: skip
    arrays, walk = (
        Arrays(q, k_in, k_out, v, p, t, factors, wholes),
        _walk_of(gl.program_id(0), size, sequences, span, cfg),
    )
    _forward(arrays, marks, first, last, (out,), walk, GIVEN, VALUES, OUTPUT, False, cfg)


@gluon.jit
def backward(q, k_in, k_out, marks, p, t, factors, wholes, grad, size, sequences, span, first_grad, cfg: gl.constexpr):
    walk = _walk_of(gl.program_id(0), size, sequences, span, cfg)
    _backward(
        Arrays(q, k_in, k_out, grad, p, t, factors, wholes), marks, first_grad, first_grad, (), walk, False, False, cfg
    )


@gluon.jit
def both_ways(
    q, k_in, k_out, marks, p, t, factors, wholes, v, first, grad, last_grad,
    size, sequences, span,
    last, states, updates, first_grad, state_grads, v_grad,
    GIVEN: gl.constexpr, GRAD_GIVEN: gl.constexpr, cfg: gl.constexpr,
):  # fmt: skip
    walk = _walk_of(gl.program_id(0) // 2, size, sequences, span, cfg)
    if gl.program_id(0) % 2 == 0:
        arrays = Arrays(q, k_in, k_out, grad, p, t, factors, wholes)
        _backward(arrays, marks, last_grad, first_grad, (v_grad, state_grads), walk, GRAD_GIVEN, True, cfg)
    else:
        others = Arrays(q, k_in, k_out, v, p, t, factors, wholes)
        _forward(others, marks, first, last, (updates, states), walk, GIVEN, True, False, True, cfg)
