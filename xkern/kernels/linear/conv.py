"""The short causal convolution. `xkern/linear/conv.py` has the same in framework arithmetic."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import load_wide, store_narrow


class Row(NamedTuple):
    """Some channels of one sequence. Positions just before its `first` real token are those of the state."""

    x: Any
    stride: Any
    state: Any
    numbers: Any
    size: Any
    first: Any
    last: Any
    weight: Any
    bias: Any
    live: Any  # which channels exist


@triton.jit
def _row(x, weight, bias, state, numbers, bounds, x_b, x_s, size, batch, channel, cfg: tl.constexpr):
    first, last = 0, size - 1
    if cfg.numbered:
        first, last = tl.load(bounds + 2 * batch), tl.load(bounds + 2 * batch + 1)
    live, shift = (channel < cfg.channels)[None, :], tl.zeros([1, cfg.block_n], tl.float32)
    if cfg.biased:
        shift = load_wide(bias + channel[None, :], live)
    slots = state + batch * (cfg.width - 1) * cfg.channels + channel[None, :]
    return Row(
        x + batch * x_b * cfg.unit + channel[None, :], x_s, slots,
        numbers + batch * size, size, first, last, weight + channel[None, :] * cfg.width, shift, live,
    )  # fmt: skip


@triton.jit
def _document(row, position, cfg: tl.constexpr):
    """-1 for padding. A row without real tokens counts as one document, so that it keeps its state."""
    if cfg.numbered:
        number = tl.load(row.numbers + tl.maximum(position, row.first), position < row.size, -1)
        number = tl.where((row.last < 0) & (position < 0), 0, number)
    else:
        number = tl.where(position < row.size, 0, -1)
    return number


@triton.jit
def _tap(row, position, document, cfg: tl.constexpr):
    """The inputs at these positions, as tokens of these documents see them."""
    seen = ((document >= 0) & (_document(row, position, cfg) == document))[:, None] & row.live
    position = position[:, None]
    values = load_wide(row.x + position.to(tl.int64) * row.stride * cfg.unit, seen & (position >= row.first))
    if cfg.given:
        slot = position - row.first + cfg.width - 1
        values += load_wide(row.state + slot * cfg.channels, seen & (position < row.first) & (slot >= 0))
    return values


@triton.jit
def _sum(row, token, document, cfg: tl.constexpr):
    total = row.bias + tl.zeros([token.shape[0], cfg.block_n], tl.float32)
    for j in tl.static_range(cfg.width):
        total = tl.fma(
            load_wide(row.weight + j, row.live), _tap(row, token + (j + 1 - cfg.width), document, cfg), total
        )
    return total


@triton.jit
def _own_document(row, token, cfg: tl.constexpr):
    return tl.where(token >= row.first, _document(row, token, cfg), -1)


@triton.jit
def forward(x, weight, bias, state, numbers, bounds, x_b, x_s, size, out, last_state, cfg: tl.constexpr):
    """One program takes a tile of tokens and channels. That of a sequence's first tile also writes its state."""
    STRIPS: tl.constexpr = (cfg.channels + cfg.block_n - 1) // cfg.block_n
    program, tiles = tl.program_id(0), tl.cdiv(size, cfg.block_m)
    tile, batch = program // STRIPS % tiles, (program // STRIPS // tiles).to(tl.int64)
    channel, token = (
        program % STRIPS * cfg.block_n + tl.arange(0, cfg.block_n),
        tile * cfg.block_m + tl.arange(0, cfg.block_m),
    )
    row = _row(x, weight, bias, state, numbers, bounds, x_b, x_s, size, batch, channel, cfg)
    document = _own_document(row, token, cfg)
    total = _sum(row, token, document, cfg)
    if cfg.silu:
        total *= tl.sigmoid(total)
    at = out + ((batch * size + token) * cfg.channels)[:, None] + channel[None, :]
    store_narrow(at, tl.where((document >= 0)[:, None], total, 0.0), (token < size)[:, None] & row.live)
    if tile == 0:
        slot = tl.arange(0, cfg.slots)
        latest = tl.where(slot < cfg.width - 1, _document(row, row.last + slot * 0, cfg), -1)
        kept = _tap(row, row.last + slot + (2 - cfg.width), latest, cfg)
        slots = last_state + ((batch * (cfg.width - 1) + slot) * cfg.channels)[:, None] + channel[None, :]
        store_narrow(slots, kept, (slot < cfg.width - 1)[:, None] & row.live)


@triton.jit
def _sum_grad(row, grads, token, document, cfg: tl.constexpr):
    """The gradient of these tokens' sums, if they are of these documents."""
    document = tl.where(_own_document(row, token, cfg) == document, document, -1)
    grad = load_wide(grads + token[:, None].to(tl.int64) * cfg.channels, (document >= 0)[:, None] & row.live)
    if cfg.silu:
        total = _sum(row, token, document, cfg)
        gate = tl.sigmoid(total)
        grad *= gate * tl.fma(total, 1.0 - gate, 1.0)
    return grad


@triton.jit
def _input_grad(row, grads, state_grads, position, STATE_GRAD: tl.constexpr, cfg: tl.constexpr):
    document, total = _document(row, position, cfg), tl.zeros([position.shape[0], cfg.block_n], tl.float32)
    for j in tl.static_range(cfg.width):
        later = _sum_grad(row, grads, position + (cfg.width - 1 - j), document, cfg)
        total = tl.fma(load_wide(row.weight + j, row.live), later, total)
    if STATE_GRAD:
        slot = position - row.last + (cfg.width - 2)
        stays = (slot >= 0) & (slot < cfg.width - 1) & (document == _document(row, row.last + slot * 0, cfg))
        total += load_wide(state_grads + slot[:, None] * cfg.channels, stays[:, None] & row.live)
    return total


@triton.jit
def backward(
    x, weight, bias, state, numbers, bounds, grad, state_grad,
    x_b, x_s, size, steps,
    x_grad, first_grad, terms,
    STATE_GRAD: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """One program takes `steps` tiles of some channels.

    Its row of `terms` [programs / strips, W + 1, C] has its sums for each of the weights, and then for the bias.
    """
    STRIPS: tl.constexpr = (cfg.channels + cfg.block_n - 1) // cfg.block_n
    program, parts = tl.program_id(0), tl.cdiv(size, cfg.block_m * steps)
    part, batch = program // STRIPS % parts, (program // STRIPS // parts).to(tl.int64)
    channel = program % STRIPS * cfg.block_n + tl.arange(0, cfg.block_n)
    row = _row(x, weight, bias, state, numbers, bounds, x_b, x_s, size, batch, channel, cfg)
    grads = grad + batch * size * cfg.channels + channel[None, :]
    state_grads = state_grad + batch * (cfg.width - 1) * cfg.channels + channel[None, :]
    place, sums = tl.arange(0, cfg.slots)[:, None], tl.zeros([cfg.slots, cfg.block_n], tl.float32)
    for tile in range(part * steps, tl.minimum((part + 1) * steps, tl.cdiv(size, cfg.block_m))):
        token = tile * cfg.block_m + tl.arange(0, cfg.block_m)
        document = _own_document(row, token, cfg)
        total = tl.where((document >= 0)[:, None], _input_grad(row, grads, state_grads, token, STATE_GRAD, cfg), 0.0)
        at = x_grad + ((batch * size + token) * cfg.channels)[:, None] + channel[None, :]
        store_narrow(at, total, (token < size)[:, None] & row.live)
        own = _sum_grad(row, grads, token, document, cfg)
        sums += tl.where(place == cfg.width, tl.sum(own, 0)[None, :], 0.0)
        for j in tl.static_range(cfg.width):
            term = tl.sum(own * _tap(row, token + (j + 1 - cfg.width), document, cfg), 0)
            sums += tl.where(place == j, term[None, :], 0.0)
    mine = terms + ((batch * parts + part) * (cfg.width + 1) + place) * cfg.channels + channel[None, :]
    tl.store(mine, sums, (place <= cfg.width) & row.live)
    if cfg.given:
        if part == 0:
            slot = tl.arange(0, cfg.slots)
            early = _input_grad(row, grads, state_grads, row.first + slot + (1 - cfg.width), STATE_GRAD, cfg)
            slots = first_grad + ((batch * (cfg.width - 1) + slot) * cfg.channels)[:, None] + channel[None, :]
            store_narrow(slots, early, (slot < cfg.width - 1)[:, None] & row.live)
