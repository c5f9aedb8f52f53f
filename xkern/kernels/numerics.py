"""Conversions and arithmetic that give the GPU's result in Triton's interpreter too.

The interpreter keeps bf16 as raw integers, truncates when it narrows, has no libdevice and no
fused multiply-add. Every way around that is in this file.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
_SELECT_BELOW = tl.constexpr("{ .reg .pred p; setp.lt.u32 p, $1, $2; selp.f32 $0, $3, $4, p; }")


@triton.constexpr_function
def zero_pair_if(comparison):
    """PTX that zeroes each of two packed 16-bit values where its two int32 compare so."""
    return (
        f"{{ .reg .pred p, q; setp.{comparison}.s32 p, $2, $4; setp.{comparison}.s32 q, $3, $5; mov.b32 $0, $1; "
        "@p and.b32 $0, $0, 0xffff0000; @q and.b32 $0, $0, 0xffff; }"
    )


@tl.core.builtin
def limit_registers(count, _semantic=None, _generator=None):
    """Triton's `maxnreg` option, set from inside a kernel, because jax-triton 0.3 cannot pass it."""
    _generator.module.set_attr("ttg.maxnreg", _semantic.builder.get_int32_attr(count.value))


@triton.jit
def widen(x):
    """To fp32."""
    if INTERPRETING and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """To `dtype`, rounding to nearest even."""
    if INTERPRETING and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def load(pointers, mask):
    """Zeros where masked. A mask that may end anywhere rules out wide loads, so whole tiles pass None."""
    if mask is None:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask, 0)
    return values


@triton.jit
def load_wide(pointers, mask):
    return widen(load(pointers, mask))


@triton.jit
def store_narrow(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def as_index(x, WIDE: tl.constexpr):
    """`x` in the type of offsets. 64-bit arithmetic is slow, so plans ask for it only when needed."""
    return tl.cast(x, tl.int64 if WIDE else tl.int32)


@triton.jit
def dot(a, b, acc, PRODUCTS: tl.constexpr):
    """PRODUCTS is how fp32 operands are multiplied: Triton's `input_precision`."""
    if INTERPRETING:
        # NumPy's fp32 sums depend on the CPU and on which operand is transposed, which differs between the passes.
        product = tl.dot(widen(a).to(tl.float64), widen(b).to(tl.float64), out_dtype=tl.float64).to(tl.float32)
        if acc is not None:
            product += acc
    else:
        product = tl.dot(a, b, acc, input_precision=PRODUCTS)
    return product


@triton.jit
def tanh(x, PRECISE: tl.constexpr):
    """Unless PRECISE, with an absolute error near 1e-7 in place of a relative one."""
    if INTERPRETING and PRECISE:
        result = tl.where(tl.abs(x) < 1e-4, x, (1.0 - 2.0 / (tl.exp(2.0 * x.to(tl.float64)) + 1.0)).to(tl.float32))
    elif PRECISE:
        result = libdevice.tanh(x)
    else:
        result = 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
    return result


@triton.jit
def where_below(index, limit, x, fill):
    """`x` where `0 <= index < limit`. Left to itself, LLVM packs these tests into bit fields, at twice the cost."""
    if INTERPRETING:
        result = tl.where((index >= 0) & (index < limit), x, fill)
    else:
        operands = [index, limit, x, tl.cast(fill, tl.float32)]
        result = tl.inline_asm_elementwise(_SELECT_BELOW, "=f,r,r,f,f", operands, tl.float32, True, 1)
    return result


@triton.jit
def where_equal(a, b, x):
    """`x` where the int32 are equal, and else 0. Left to itself, LLVM unpacks each pair of 16-bit values."""
    if INTERPRETING or x.dtype == tl.float32:
        result = tl.where(a == b, x, tl.zeros_like(x))
    else:
        result = tl.inline_asm_elementwise(zero_pair_if("ne"), "=r,r,r,r,r,r", [x, a, b], x.dtype, True, 2)
    return result


@triton.jit
def as_bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def divide_by_shared(x, divisor):
    """`x / divisor`, correctly rounded, at the cost of one true division for each divisor (Markstein)."""
    if INTERPRETING:
        quotient = x / divisor
    else:
        # The remainder of a tiny dividend would underflow.
        boost = tl.where(divisor < 2.0**-60, 2.0**64, 1.0)
        x, divisor = x * boost, divisor * boost
        reciprocal = tl.div_rn(1.0, divisor)
        estimate = x * reciprocal
        # The signs are arranged so that minus zero survives.
        quotient = tl.fma(tl.fma(estimate, divisor, x * -1.0), reciprocal * -1.0, estimate)
    return quotient


@triton.constexpr_function
def _spread_bytes():
    picks = "".join(f"prmt.b32 ${n}, x, 0x4B000000, 0x744{n}; " for n in range(4))
    return f"{{ .reg .b32 x; xor.b32 x, $4, 0x80808080; {picks}}}"


@triton.jit
def in_mantissas(byte):
    """2^23 + 128 + the int8 that each byte holds. Left to itself, LLVM takes two instructions for each."""
    if INTERPRETING:
        bits = byte.to(tl.int32) ^ 0x4B000080
    else:
        bits = tl.inline_asm_elementwise(_spread_bytes(), "=r,=r,=r,=r,r", [byte], tl.int32, True, 4)
    return as_float(bits)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def peak_bits(x):
    """Those of each row's largest magnitude, or of a NaN if it has one."""
    if INTERPRETING:
        bits = tl.max(as_bits(x) & 0x7FFFFFFF, 1, keep_dims=True)
    else:
        bits = as_bits(tl.reduce(tl.abs(x), 1, _larger, keep_dims=True))
    return bits
