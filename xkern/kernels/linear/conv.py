"""The short causal convolution. `xkern/linear/conv.py` has the same in framework arithmetic.

A program takes some channels through `span` tokens, with a window of the last W inputs in its registers. It loads
`cfg.block_m` tokens at a time, and starts early enough to fill the window.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import LOG2_E, load, load_wide, store_narrow, widen


class Row(NamedTuple):
    """Some channels of one sequence. Positions just before its `first` real token are those of the state."""

    x: Any
    stride: Any
    state: Any
    numbers: Any
    size: Any
    first: Any
    last: Any
    weights: Any
    bias: Any
    live: Any  # which channels exist


class Window(NamedTuple):
    """The latest comes last."""

    inputs: Any
    documents: Any


@triton.jit
def _place(parts, cfg: tl.constexpr):
    STRIPS: tl.constexpr = (cfg.channels + cfg.block_n - 1) // cfg.block_n
    program = tl.program_id(0)
    channel = program % STRIPS * cfg.block_n + tl.arange(0, cfg.block_n)
    return (program // STRIPS // parts).to(tl.int64), program // STRIPS % parts, channel


@triton.jit
def _row(x, weight, bias, state, numbers, bounds, x_b, x_s, size, batch, channel, cfg: tl.constexpr):
    first, last = 0, size - 1
    if cfg.numbered:
        first, last = tl.load(bounds + 2 * batch), tl.load(bounds + 2 * batch + 1)
    live, weights = channel < cfg.channels, ()
    for j in tl.static_range(cfg.width):
        weights += (load_wide(weight + channel * cfg.width + j, live),)
    shift = load_wide(bias + channel, live) if cfg.biased else tl.zeros([cfg.block_n], tl.float32)
    return Row(
        x + batch * x_b * cfg.unit + channel, x_s, state + batch * (cfg.width - 1) * cfg.channels + channel,
        numbers + batch * size, size, first, last, weights, shift, live,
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
def _live_if(row, condition):
    return tl.where(condition, row.live, False)  # the interpreter cannot broadcast a comparison for `&`


@triton.jit
def _fetch(row, array, stride, start, end, COUNT: tl.constexpr, cfg: tl.constexpr):
    """All loads come before the first store, past which the compiler would not move them."""
    rows, documents = (), ()
    for n in tl.static_range(COUNT):
        position = start + n
        inside = (position >= row.first) & (position < tl.minimum(end, row.size))
        rows += (load(array + tl.cast(position, tl.int64) * stride, _live_if(row, inside)),)
        documents += (_document(row, position, cfg),)
    return rows, documents


@triton.jit
def _or_state(row, position, fetched, cfg: tl.constexpr):
    values = widen(fetched)
    if cfg.given:
        slot = position - row.first + cfg.width - 1
        if (slot >= 0) & (position < row.first):
            values = load_wide(row.state + slot * cfg.channels, row.live)
    return values


@triton.jit
def _zeros(COUNT: tl.constexpr, cfg: tl.constexpr):
    return (tl.zeros([cfg.block_n], tl.float32),) * COUNT


@triton.jit
def _empty_window(cfg: tl.constexpr):
    return Window(_zeros(cfg.width, cfg), (tl.full([], -1, tl.int32),) * cfg.width)


@triton.jit
def _slide(window, values, document):
    return Window(window.inputs[1:] + (values,), window.documents[1:] + (document,))


@triton.jit
def _if_same(values, document, own, cfg: tl.constexpr):
    return tl.where((document == own) & (own >= 0), values, 0.0) if cfg.numbered else values


@triton.jit
def _taps(row, window, token, cfg: tl.constexpr):
    """The window as its latest token sees it, their sum, and that token's document if it is real."""
    taps, total, own = (), row.bias, tl.where(token >= row.first, window.documents[cfg.width - 1], -1)
    for j in tl.static_range(cfg.width):
        taps += (_if_same(window.inputs[j], window.documents[j], own, cfg),)
        total = tl.fma(row.weights[j], taps[j], total)
    return taps, total, own


@triton.jit
def _sigmoid(x):
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))  # a division takes five instructions more
    return root * root


@triton.jit
def forward(x, weight, bias, state, numbers, bounds, x_b, x_s, size, span, out, last_state, cfg: tl.constexpr):
    """The program of a sequence's first tokens also writes its state."""
    batch, part, channel = _place(tl.cdiv(size, span), cfg)
    row = _row(x, weight, bias, state, numbers, bounds, x_b, x_s, size, batch, channel, cfg)
    begin, end, window = part * span, tl.minimum((part + 1) * span, size), _empty_window(cfg)
    for start in range(begin + 1 - cfg.width, end, cfg.block_m):
        fetched, documents = _fetch(row, row.x, tl.cast(x_s, tl.int64) * cfg.unit, start, end, cfg.block_m, cfg)
        for n in tl.static_range(cfg.block_m):
            token = start + n
            window = _slide(window, _or_state(row, token, fetched[n], cfg), documents[n])
            _seen, total, own = _taps(row, window, token, cfg)
            if cfg.silu:
                total *= _sigmoid(total)
            at = out + (batch * size + token) * cfg.channels + channel
            store_narrow(at, _if_same(total, own, own, cfg), _live_if(row, (token >= begin) & (token < end)))
    if part == 0:
        oldest, latest = row.last + 2 - cfg.width, _document(row, row.last, cfg)
        kept, theirs = _fetch(row, row.x, tl.cast(x_s, tl.int64) * cfg.unit, oldest, size, cfg.width - 1, cfg)
        for slot in tl.static_range(cfg.width - 1):
            values = _if_same(_or_state(row, oldest + slot, kept[slot], cfg), theirs[slot], latest, cfg)
            store_narrow(last_state + (batch * (cfg.width - 1) + slot) * cfg.channels + channel, values, row.live)


@triton.jit
def _input_grad(row, sum_grads, documents, state_grads, position, STATE_GRAD: tl.constexpr, cfg: tl.constexpr):
    """Of the window's oldest input."""
    total = row.weights[cfg.width - 1] * sum_grads[0]
    for j in tl.static_range(1, cfg.width):
        total = tl.fma(row.weights[cfg.width - 1 - j], _if_same(sum_grads[j], documents[j], documents[0], cfg), total)
    if STATE_GRAD:
        slot = position - row.last + (cfg.width - 2)
        if (slot >= 0) & (slot < cfg.width - 1):
            kept = load_wide(state_grads + slot * cfg.channels, row.live)
            total += _if_same(kept, documents[0], _document(row, row.last, cfg), cfg)
    return total


@triton.jit
def backward(
    x, weight, bias, state, numbers, bounds, grad, state_grad,
    x_b, x_s, size, span,
    x_grad, first_grad, terms,
    STATE_GRAD: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """An input's gradient is complete W - 1 tokens later, so the programs go that far past the end.

    A program's row of `terms` [programs / strips, W + 1, C] has its sums for each of the weights and for the bias.
    """
    REACH: tl.constexpr = cfg.width - 1
    parts = tl.cdiv(size + REACH, span)
    batch, part, channel = _place(parts, cfg)
    row = _row(x, weight, bias, state, numbers, bounds, x_b, x_s, size, batch, channel, cfg)
    grads, slots = grad + batch * size * cfg.channels + channel, batch * REACH * cfg.channels + channel
    begin, end, window = part * span, tl.minimum((part + 1) * span, size + REACH), _empty_window(cfg)
    sum_grads, sums = _zeros(cfg.width, cfg), _zeros(cfg.width + 1, cfg)
    for start in range(begin - 2 * REACH, end, cfg.block_m):
        fetched, documents = _fetch(row, row.x, tl.cast(x_s, tl.int64) * cfg.unit, start, end, cfg.block_m, cfg)
        out_grads = _fetch(row, grads, cfg.channels, start, end, cfg.block_m, cfg)[0]
        for n in tl.static_range(cfg.block_m):
            token = start + n
            window = _slide(window, _or_state(row, token, fetched[n], cfg), documents[n])
            taps, total, own = _taps(row, window, token, cfg)
            sum_grad = _if_same(widen(out_grads[n]), own, own, cfg)
            if cfg.silu:
                gate = _sigmoid(total)
                sum_grad *= gate * tl.fma(total, 1.0 - gate, 1.0)
            sum_grads, counted, added = sum_grads[1:] + (sum_grad,), tl.where(token >= begin, sum_grad, 0.0), ()
            for j in tl.static_range(cfg.width):
                added += (tl.fma(counted, taps[j], sums[j]),)
            sums, position, is_mine = (
                added + (sums[cfg.width] + counted,),
                token - REACH,
                (token >= begin) & (token < end),
            )
            total = _input_grad(row, sum_grads, window.documents, state_grad + slots, position, STATE_GRAD, cfg)
            if cfg.given:
                is_early = is_mine & (position < row.first) & (token >= row.first)
                store_narrow(first_grad + slots + (token - row.first) * cfg.channels, total, _live_if(row, is_early))
            if cfg.numbered:
                total = tl.where(position >= row.first, total, 0.0)
            at = x_grad + (batch * size + position) * cfg.channels + channel
            store_narrow(at, total, _live_if(row, is_mine & (position >= 0)))
    for j in tl.static_range(cfg.width + 1):
        tl.store(terms + ((batch * parts + part) * (cfg.width + 1) + j) * cfg.channels + channel, sums[j], row.live)
