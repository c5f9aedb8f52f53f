"""The online softmax: a row's reference, its total weight, and the result that they give."""

import triton
import triton.language as tl

from xkern.kernels.attention.scores import power, with_bias
from xkern.kernels.numerics import INF, LN_2

_LN_2_REST = tl.constexpr(7.348693e-09)  # what fp32's ln 2 lacks of the inverse of fp32's log2 e


@triton.jit
def against_maximum(logits, bias, peak, cfg: tl.constexpr):
    """The weights against the running maximum, the factor that brings earlier ones to it, and that maximum."""
    new_peak = tl.maximum(peak, tl.max(with_bias(logits, bias, cfg), 1))
    base = tl.where(new_peak == -INF, 0.0, new_peak)
    shifted = logits + with_bias(-base[:, None], bias, cfg) if cfg.biased else logits - base[:, None]
    return power(shifted, cfg), power(peak - base, cfg), new_peak


@triton.jit
def natural_lse(peak, total, cfg: tl.constexpr):
    if cfg.natural:
        lse = peak + tl.log(total)
    elif cfg.biased:
        # A bias may make the peak so large that only one rounding can be afforded.
        lse = tl.fma(peak, LN_2, tl.fma(peak, _LN_2_REST, tl.log(total)))
    else:
        lse = (peak + tl.log2(total)) * LN_2
    return lse


@triton.jit
def merged(out, lse, earlier_out, earlier_lse):
    """The LSE merge of two results, in which a row without keys is 0 and -inf."""
    top = tl.maximum(lse, earlier_lse)
    base = tl.where(top == -INF, 0.0, top)
    new, old = tl.exp(lse - base), tl.exp(earlier_lse - base)
    total = new + old
    unit = tl.where(total == 0, 0.0, tl.div_rn(1.0, total))
    return tl.fma(out, (new * unit)[:, None], earlier_out * (old * unit)[:, None]), base + tl.log(total)
