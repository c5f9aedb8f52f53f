"""Hopper's instructions that Gluon lacks, or that Triton 3.6 and 3.9 name differently."""

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from xkern.kernels.numerics import zero_pair_if

_ANY_ABOVE = gl.constexpr(
    "{ .reg .pred above; setp.gt.f32 above, $4, $8; setp.gt.or.f32 above, $5, $8, above; "
    "setp.gt.or.f32 above, $6, $8, above; setp.gt.or.f32 above, $7, $8, above;"
)
_SELECT_BY_BIT = gl.constexpr(
    "{ .reg .pred p; .reg .b32 n; and.b32 n, $1, $2; setp.ne.b32 p, n, 0; selp.f32 $0, $3, $4, p; }"
)
_ZERO_BELOW = gl.constexpr("{ .reg .pred p; setp.lt.s32 p, $2, $3; selp.f32 $0, 0f00000000, $1, p; }")
_ADD_FOUR = gl.constexpr(
    "{ .reg .pred p; setp.ge.s32 p, $12, 0; @p red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11}; }"
)
_VOTE = gl.constexpr("vote.sync.any.pred above, above, 0xffffffff; selp.b32 $0, 1, 0, above; }")
# With Triton's own atomics, ptxas no longer sees that warps stay converged, and stops using uniform registers.
_FIRST_LANE = "{ .reg .pred first; .reg .b32 n; mov.b32 n, %laneid; setp.eq.b32 first, n, 0;"
_FETCH_AND_COUNT = gl.constexpr(
    _FIRST_LANE + "@first atom.relaxed.gpu.global.inc.u32 n, [$1], 0xfffffffe; shfl.sync.idx.b32 $0, n, 0, 31, -1; }"
)
_COUNT = gl.constexpr(_FIRST_LANE + "@first red.release.gpu.global.inc.u32 [$1], 0x7fffffff; }")
_NEGATE = gl.constexpr(_FIRST_LANE + "@first red.release.gpu.global.or.b32 [$1], 0x80000000; }")
_READ = gl.constexpr("{ .reg .b32 n; ld.acquire.gpu.global.b32 n, [$1]; shfl.sync.idx.b32 $0, n, 0, 31, -1; }")


@builtin
def _tma_add(desc, at, source, _semantic=None):
    """Triton 3.6 can lower a TMA reduction, but Gluon has no name for it."""
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, at, source.handle)


@builtin
def reinterpret(buffer, dtype, shape, layout, _semantic=None):
    view = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return view(dtype, shape, layout, _semantic=_semantic)


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_add = getattr(tma, "async_atomic_add", _tma_add)
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # those of one partition


@gluon.jit
def _ptx(TEXT: gl.constexpr):
    return gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, False, 1)


@gluon.jit
def opaque(number):
    """The same int32. LLVM cannot hoist what depends on it out of a loop, where that would hold registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, False, 1)


@gluon.constexpr_function
def _turn(operation, group):
    return f"bar.{operation} {8 + group}, 256;"  # Triton's own barriers have the low numbers


@gluon.jit
def take_turn(GROUP: gl.constexpr):
    """The warpgroups take turns at the tensor cores, so that one's softmax runs under the other's products."""
    _ptx(_turn("sync", GROUP))


@gluon.jit
def give_turn(GROUP: gl.constexpr):
    _ptx(_turn("arrive", GROUP))


@gluon.jit
def opaque_pairs(values):
    """The same 16-bit values. LLVM cannot merge the narrowing before this with that of another branch."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2)


@gluon.jit
def fetch_and_count(counter):
    """Once for a warp, as are the next three."""
    return gl.inline_asm_elementwise(_FETCH_AND_COUNT, "=r,l", [counter], gl.int32, False, 1)


@gluon.jit
def count_and_release(counter):
    gl.inline_asm_elementwise(_COUNT, "=r,l", [counter], gl.int32, False, 1)


@gluon.jit
def negate_and_release(counter):
    """It sets the sign bit."""
    gl.inline_asm_elementwise(_NEGATE, "=r,l", [counter], gl.int32, False, 1)


@gluon.jit
def read_and_acquire(counter):
    return gl.inline_asm_elementwise(_READ, "=r,l", [counter], gl.int32, False, 1)


@gluon.jit
def add_in_fours(pointers, terms, index):
    """Where `index` is not negative. A thread's pointers come in runs of four."""
    operands = [pointers.to(gl.int64), terms, index]
    gl.inline_asm_elementwise(_ADD_FOUR, "=r,=r,=r,=r,l,l,l,l,f,f,f,f,r,r,r,r", operands, gl.int32, False, 4)


@gluon.jit
def await_additions():
    """Until TMA's sums are in global memory. `tma.store_wait` only waits until it has read their terms."""
    _ptx("cp.async.bulk.wait_group 0;")


@gluon.jit
def run_of_bits(first, count):
    """Neither is negative. Bits past the word's end are dropped."""
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, $1, $2;", "=r,r,r", [first, count], gl.int32, True, 1)


@gluon.jit
def where_set(word, bit, values, FILL: gl.constexpr):
    """With constant bits, ptxas turns seven of them into predicates at once."""
    operands = [word, 1 << bit, values, gl.to_tensor(FILL)]
    return gl.inline_asm_elementwise(_SELECT_BY_BIT, "=f,r,r,f,f", operands, gl.float32, True, 1)


@gluon.jit
def zero_below(values, numbers, limit):
    """Zeros where `numbers < limit`. For a plain select, LLVM would unpack each pair of 16-bit values."""
    if values.dtype == gl.float32:
        kept = gl.inline_asm_elementwise(_ZERO_BELOW, "=f,f,r,r", [values, numbers, limit], gl.float32, True, 1)
    else:
        kept = gl.inline_asm_elementwise(
            zero_pair_if("lt"), "=r,r,r,r,r,r", [values, numbers, limit], values.dtype, True, 2
        )
    return kept


@gluon.jit
def warp_has_any_above(values, limit):
    """Over this warp's part of [64, 8] values, four to a thread. A branch on it must hold no barrier.

    Gluon makes a scalar only by reducing over all warps, through shared memory. So one statement opens a PTX scope
    and compares, and the next votes and closes it.
    """
    gl.inline_asm_elementwise(_ANY_ABOVE, "=r,=r,=r,=r,f,f,f,f,f,f,f,f", [values, limit], gl.int32, False, 4)
    return _ptx(_VOTE) != 0


@gluon.jit
def prefetch_lines(pointers, index):
    """Their lines of 128 bytes into the L2 cache, where `index` is not negative."""
    TEXT: gl.constexpr = "{ .reg .pred p; setp.ge.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    gl.inline_asm_elementwise(TEXT, "=r,l,r", [pointers.to(gl.int64), index], gl.int32, False, 1)
