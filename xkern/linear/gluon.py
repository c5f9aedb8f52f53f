"""Launches the recurrences' Gluon kernels, in place of the Triton ones for the scans and the gradients."""

import dataclasses
from typing import Any

from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Descriptor, Launch, Output, dense_spec, live_strides
from xkern.linear.spec import Recurrence
from xkern.linear.triton import FACTORS, ScanConfig, TritonScan

_WIDEST = 128
_TERMS = 6  # that the gradients' kernel writes for each token
_OF_VALUES = ("v", "grad", "out", "updates", "v_grad")
_SCAN_REGISTERS, _GRADIENT_REGISTERS = 144, 128


def obstacle(fw: Framework, x: Recurrence) -> str | None:
    dim, v_dim = x.q.shape[3], x.v.shape[3]
    if fw.dtype(x.q) != "bfloat16":
        return "it takes bfloat16 only"
    if dim % 8 or v_dim % 8 or max(dim, v_dim) > _WIDEST:
        return f"its head sizes are multiples of 8 up to {_WIDEST}, not {dim} and {v_dim}"
    return None


def _of_tokens(x: ArraySpec, width: int) -> Descriptor:
    return Descriptor(x.shape, live_strides(x), (1, 64, 1, width))


def _of_chunks(shape: tuple[int, ...], rows: int, width: int) -> Descriptor:
    """For a dense [B, H, chunks, rows, columns]."""
    x = dense_spec((shape[0] * shape[1] * shape[2], shape[3], 1, shape[4]), "")
    return Descriptor(x.shape, live_strides(x), (1, rows, 1, width))


class GluonScan(TritonScan):
    def _readable(self, x: Array) -> Array:
        return self.fw.for_tma(x)

    def _tile(self) -> tiles.AttentionTile:
        return tiles.GLUON_SCAN[self.x.g is not None and self.x.g.ndim == 4]

    def _walk(self, plan: Launch, arrays: dict[str, Any], config: ScanConfig) -> list[Array]:
        given = {name: x for name, x in (self.prepared._asdict() | arrays).items() if x is not None}
        specs = {
            name: dense_spec(*x[:2]) if isinstance(x, Output) else self.fw.describe(x) for name, x in given.items()
        }
        width, specs["q"] = config.key_width, specs["q_in"]
        of_tokens = dict.fromkeys(("q", "k_in", "k_out"), width) | dict.fromkeys(_OF_VALUES, 64)
        of_chunks = {"p": (64, 64), "t": (64, 64), "factors": (4, 64), "wholes": (1, width)}
        of_chunks |= dict.fromkeys(("states", "state_grads"), (64, width))
        descriptors = {name: _of_tokens(specs[name], n) for name, n in of_tokens.items() if name in specs}
        descriptors |= {name: _of_chunks(specs[name].shape, *n) for name, n in of_chunks.items() if name in specs}
        kernel = plan.kernel.replace("linear.", "linear.hopper.")
        plan = dataclasses.replace(plan, kernel=kernel, gluon=True, registers=_SCAN_REGISTERS, descriptors=descriptors)
        return super()._walk(plan, arrays, config)

    def _gradients(self, *kept: Array) -> tuple[Array, Array, Array | None, Array]:
        if self.config.by_channel:
            return super()._gradients(*kept)
        fw, x, config, (q, k, *_) = self.fw, self.x, self.config, self.inputs
        jobs, v_width = self.by_chunk[0] * config.key_heads * self.by_chunk[2], tiles.padded_channels(config.v_dim, 90)
        descriptors = {
            **{name: _of_tokens(fw.describe(y), config.key_width) for name, y in (("q", q), ("k", k))},
            **dict.fromkeys(("grad", "updates", "v_grad"), _of_tokens(dense_spec(x.out_shape, ""), v_width)),
            **dict.fromkeys(("states", "state_grads"), _of_chunks(kept[1].shape, v_width, config.key_width)),
            "factors": _of_chunks(self.prepared.factors.shape, FACTORS, 64),
        }
        outputs = *[Output(tuple(x.q.shape), "bfloat16")] * 2, Output((*self.by_chunk, _TERMS, 64), "float32")
        programs = min(jobs, fw.target(q).multiprocessors)
        plan = Launch("linear.hopper.gradients.gradients", programs, {"jobs": jobs}, outputs, gluon=True)
        plan = dataclasses.replace(plan, registers=_GRADIENT_REGISTERS, descriptors=descriptors)
        q_grad, k_grad, sums = self._launch(plan, (q, k, self.marks, *self.prepared[2:4], *kept))
        return q_grad, k_grad, None, sums
