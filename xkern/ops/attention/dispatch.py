"""Chooses the one backend that computes all blocks of an attention call's forward or backward pass."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from xkern import backends
from xkern.framework import Framework, Target
from xkern.ops.attention import vendor
from xkern.ops.attention.block import BlockAttention, Scores
from xkern.ops.attention.options import Inputs, Options
from xkern.ops.attention.portable import PortableAttention
from xkern.ops.attention.triton import TritonAttention
from xkern.ring.schedule import Schedule

# cuDNN builds a graph for each new shape and costs more host time a call; small blocks do not repay that.
_SMALL_BLOCK = 2**25
_SMALL_CAUSAL_BLOCK = 2**29
_LARGEST_SOFTCAP = 2.0**64  # it changes no logit that fp32 can tell from its neighbours, and scale / softcap is normal
_MANY_KEYS = 2**16  # fp16 rounds a weight under 2^-25 to zero, so this many may lose 0.2% of the total


class Vendors(NamedTuple):
    kernels: Mapping[str, Callable[[], vendor.VendorKernel]]  # loaded when they are first considered
    unwanted: Collection[str] = ()  # by the framework's own switches; "auto" passes over them

    @property
    def backends(self) -> tuple[str, ...]:
        return (*self.kernels, *backends.KERNEL_BACKENDS)


def select(
    fw: Framework, vendors: Vendors, inputs: Inputs, options: Options, schedule: Schedule, backward: bool
) -> tuple[str, BlockAttention]:
    shape, dtype, target = tuple(inputs.q.shape), fw.dtype(inputs.q), fw.target(inputs.q)
    scale = shape[3] ** -0.5 if options.scale is None else float(options.scale)
    softcap = None if options.softcap is None else min(float(options.softcap), _LARGEST_SOFTCAP)
    scores = Scores(scale, softcap, dtype == "float16" and schedule.keys_seen > _MANY_KEYS)

    def obstacle(name: str) -> str | None:
        if name == "triton":
            return target.no_triton
        if options.deterministic:
            return "its backward pass does not repeat bit for bit, which deterministic=True asks for"
        if inputs.q_ids is not None or inputs.block_mask is not None:
            return "it takes neither segment_ids nor block_mask"
        largest = (shape[0], max(shape[1], inputs.k.shape[1]), *shape[2:])
        reason = vendor.obstacle(name, target, largest, dtype, scores, schedule.bands)
        return reason or vendors.kernels[name]().missing(scores)

    pairs = shape[0] * shape[2] * max((band.rows * band.columns for band in schedule.bands), default=0)
    triton_wins = pairs < _SMALL_BLOCK or (not backward and _forward_is_faster(target, shape[3], pairs, schedule))
    unwanted = vendors.kernels if scores.faint else vendors.unwanted
    preference = [
        name for name in _preference(target, triton_wins) if name in vendors.backends and name not in unwanted
    ]
    name = backends.first_able(backends.requested(options.backend, vendors.backends), preference, obstacle)
    if name in vendors.kernels:
        return name, vendor.VendorAttention(fw, scores, dtype, vendors.kernels[name]())
    kind = TritonAttention if name == "triton" else PortableAttention
    return name, kind(fw, scores, int(options.block_size), dtype, schedule.partial)


def _forward_is_faster(target: Target, dim: int, pairs: int, schedule: Schedule) -> bool:
    """Where Triton's forward pass has measured faster than cuDNN's."""
    small_causal = pairs < _SMALL_CAUSAL_BLOCK and all(band.cuts for band in schedule.bands)
    return target.arch == 90 and (dim in (32, 64) or (dim == 128 and small_causal))


def _preference(target: Target, triton_wins: bool) -> tuple[str, ...]:
    if not target.gpu:
        return ()
    if target.arch < 90:
        return ("flash", "cudnn", "triton")
    return ("triton", "cudnn", "flash") if triton_wins else ("cudnn", "triton", "flash")
