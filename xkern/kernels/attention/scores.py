"""From queries and keys to softmax weights.

A score is a dot product, or under a softcap the tanh of a scaled one. `logit_scale` turns it into a logit. Logits are
in base 2, which saves a multiplication, except in fp32 or beside a dense bias, where converting them would show.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import INF, LOG2_E, dot, load_wide, narrow, tanh

FP16_ROOM = tl.constexpr(2.0**14)  # what the largest of some tiny values is scaled to, before they become fp16
_HIDING_BIAS = tl.constexpr(-(2.0**26))


class Scaling(NamedTuple):
    scale: Any
    softcap: Any


@triton.jit
def read_scaling(scale, scale_array, softcap, cfg: tl.constexpr):
    return Scaling(load_wide(scale_array, None) if cfg.scale_in_memory else scale, softcap)


@triton.jit
def scores_of(outer_rows, inner_rows, scaling, cfg: tl.constexpr):
    return capped(dot(outer_rows, tl.trans(inner_rows), None, cfg.products), scaling, cfg)


@triton.jit
def capped(products, scaling, cfg: tl.constexpr):
    if cfg.capped:
        products = tanh(products * (scaling.scale / scaling.softcap), cfg.exact_tanh)
    return products


@triton.jit
def logit_scale(scaling, cfg: tl.constexpr):
    return (scaling.softcap if cfg.capped else scaling.scale) * (1.0 if cfg.natural else LOG2_E)


@triton.jit
def power(logits, cfg: tl.constexpr):
    return tl.exp(logits) if cfg.natural else tl.exp2(logits)


@triton.jit
def with_bias(logits, bias, cfg: tl.constexpr):
    """One rounding, so that a large bias and a large reference cancel exactly."""
    if cfg.biased:
        logits = tl.fma(bias, 1.0 if cfg.natural else LOG2_E, logits)
    return logits


@triton.jit
def weights_of(scores, shift, scaling, cfg: tl.constexpr):
    return power(tl.fma(scores, logit_scale(scaling, cfg), shift), cfg)


@triton.jit
def weights_again(scores, shift, bias, scaling, cfg: tl.constexpr):
    """In the backward pass, where `shift` is minus the LSE."""
    if cfg.biased:
        # Both may be large, and their difference is exact only in the natural base, in which they are stored.
        shift = (bias + shift) * (1.0 if cfg.natural else LOG2_E)
    return weights_of(scores, shift, scaling, cfg)


@triton.jit
def score_grads(logit_grads, scores, cfg: tl.constexpr):
    """Without the factor `scale`, which is applied once, at the end."""
    if cfg.capped:
        logit_grads *= 1.0 - scores * scores
    return logit_grads


@triton.jit
def add_product(acc, factors, rows, cfg: tl.constexpr):
    # Tensor cores truncate their sums, which would add up over a long walk.
    if cfg.fp32 and cfg.products != "ieee":
        acc += dot(factors, rows, None, cfg.products)
    elif cfg.fp16_may_underflow:
        # Triton would fold a plain sum into the product.
        acc = tl.fma(dot(narrow(factors, rows.dtype), rows, None, cfg.products), 1.0, acc)
    else:
        acc = dot(narrow(factors, rows.dtype), rows, acc, cfg.products)
    return acc


@triton.jit
def read_key_bias(pointers, mask):
    """Against a reference as low as the -1e9 of an additive mask, the rounding alone would overflow a weight."""
    bias = load_wide(pointers, mask)
    return tl.where(bias < _HIDING_BIAS, -INF, bias)


@triton.jit
def pack_bias(
    bias, ids,
    bias_b, bias_s, bias_h, heads, size, length, padded_size,
    packed,
    SEGMENTED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One program copies ROWS keys of `bias` [B, size, heads] into fp32 [B, heads, padded_size], with 0 for padding.

    The other kernels can then load it in wide pieces and without masks.
    """
    program = tl.program_id(0).to(tl.int64)
    tiles = padded_size // ROWS
    head, batch = program % heads, program // heads // tiles
    token = program // heads % tiles * ROWS + tl.arange(0, ROWS)
    real = token < length
    if SEGMENTED:
        real = tl.load(ids + batch * size + token, real, -1) >= 0
    values = read_key_bias(bias + batch * bias_b + token * bias_s + head * bias_h, real)
    tl.store(packed + (batch * heads + head) * padded_size + token, values)


@triton.jit
def packed_row(array, row, size, cfg: tl.constexpr):
    """A row of an array whose last axis is `size`, padded."""
    return array + row * (tl.cdiv(size, cfg.padding) * cfg.padding)


@triton.jit
def bias_row(packed, batch, head, k_size, cfg: tl.constexpr):
    return packed_row(packed, batch * cfg.bias_heads + head // (cfg.heads // cfg.bias_heads), k_size, cfg)


@triton.jit
def load_bias(row, start, ROWS: tl.constexpr, cfg: tl.constexpr):
    return tl.load(row + start + tl.arange(0, ROWS)) if cfg.biased else tl.zeros([ROWS], tl.float32)
