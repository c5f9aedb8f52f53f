"""The order in which `"auto"` tries the backends. It takes the first that can serve and whose condition holds.

The conditions are about speed alone, as measured on an H100. A named backend ignores them.
"""

from collections.abc import Callable

from xkern.attention.backends.base import Backend
from xkern.attention.backends.cudnn import CudnnBackend
from xkern.attention.backends.decode import FEW_QUERIES, DecodeBackend
from xkern.attention.backends.flash import FlashBackend
from xkern.attention.backends.gluon import GluonBackend
from xkern.attention.backends.gluon_plans import widths
from xkern.attention.backends.portable import PortableBackend
from xkern.attention.backends.selection import SelectionBackend
from xkern.attention.backends.triton import TritonBackend
from xkern.attention.problem import Problem, Sizes

Condition = Callable[[Problem, Sizes], bool]

# Pairs of queries and keys. Below these, Triton is as fast and costs less host time.
_SMALL_BLOCK, _SMALL_CAUSAL_BLOCK = 2**25, 2**29


def _on_gpu(problem: Problem, _sizes: Sizes) -> bool:
    return problem.target.gpu


def _whole_heads_leave_gpu_idle(problem: Problem, sizes: Sizes) -> bool:
    target = problem.target
    return target.gpu and (
        sizes.queries <= 2 * FEW_QUERIES or sizes.batch * problem.whole_heads < target.multiprocessors
    )


def _fills_gluons_tiles(problem: Problem, sizes: Sizes) -> bool:
    return sizes.tiled_pairs * problem.whole_heads >= _SMALL_BLOCK and problem.widest > 32 and problem.block_size != 64


def _gluon_beats_cudnn(problem: Problem, sizes: Sizes) -> bool:
    lags = problem.context.backward and widths(problem.dim, problem.v_dim) == (192, 128)
    return not lags and _fills_gluons_tiles(problem, sizes)


def _loses_no_weights(problem: Problem, _sizes: Sizes) -> bool:
    return not problem.fp16_may_underflow


def _before_hopper(problem: Problem, _sizes: Sizes) -> bool:
    return problem.target.arch < 90 and not problem.fp16_may_underflow


def _cudnn_beats_triton(problem: Problem, sizes: Sizes) -> bool:
    if problem.fp16_may_underflow or problem.target.arch < 90:
        return not problem.fp16_may_underflow
    if (pairs := sizes.pairs * problem.whole_heads) < _SMALL_BLOCK:
        return False
    if problem.context.backward or problem.target.arch > 90:
        return True
    small_causal = pairs < _SMALL_CAUSAL_BLOCK and all(band.cuts for band in sizes.bands)
    return problem.dim not in (32, 64) and not (problem.dim == 128 and small_causal)


TABLE: tuple[tuple[type[Backend], Condition], ...] = (
    (DecodeBackend, _whole_heads_leave_gpu_idle),
    (GluonBackend, _gluon_beats_cudnn),
    (FlashBackend, _before_hopper),
    (CudnnBackend, _cudnn_beats_triton),
    (GluonBackend, _fills_gluons_tiles),
    (DecodeBackend, _on_gpu),
    (TritonBackend, _on_gpu),
    (SelectionBackend, _on_gpu),
    (CudnnBackend, _loses_no_weights),  # these two serve where Triton is missing
    (FlashBackend, _loses_no_weights),
    (PortableBackend, lambda *_: True),
)
