"""Launches the recurrences' Gluon kernels, in place of the Triton ones for the scans and the gradients."""

import dataclasses
from collections.abc import Sequence

from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Descriptor, Launch, Output, dense_spec, live_strides, suits_tma
from xkern.linear.spec import Recurrence
from xkern.linear.triton import FACTORS, ScanConfig, TritonScan

_WIDEST = 128
_TERMS = 6  # that the gradients' kernel writes for each token
_SCAN_INPUTS = ("q", "k_in", "k_out", "v", "marks", "p", "t", "factors", "wholes")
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
        return x if suits_tma(self.fw.describe(x)) and self.fw.starts_aligned(x) else self.fw.copy(x)

    def _tile(self) -> tiles.AttentionTile:
        return tiles.GLUON_SCAN[self.x.g is not None and self.x.g.ndim == 4]

    def _walk(
        self, name: str, inputs: Sequence[Array | None], outputs: dict[str, Output | None], config: ScanConfig,
        **flags: bool,
    ) -> list[Array]:  # fmt: skip
        given = {key: self.fw.describe(x) for key, x in zip(_SCAN_INPUTS, inputs, strict=False) if x is not None}
        given |= {key: dense_spec(*x[:2]) for key, x in outputs.items() if x is not None}
        width = config.key_width
        of_tokens = {"q": width, "k_in": width, "k_out": width, "v": 64, "out": 64, "updates": 64}
        of_chunks = {"p": (64, 64), "t": (64, 64), "factors": (4, 64), "wholes": (1, width), "states": (64, width)}
        descriptors = {key: _of_tokens(given[key], n) for key, n in of_tokens.items() if key in given}
        descriptors |= {key: _of_chunks(given[key].shape, *n) for key, n in of_chunks.items() if key in given}
        kernel, programs = f"linear.hopper.scan.{name}", self.segments * self._programs(config)
        plan = Launch(kernel, programs, {}, (*outputs.values(),), 4, 1, True, _SCAN_REGISTERS, descriptors)
        return self._launch(plan, inputs, config, **flags)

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
        outputs = *[Output(tuple(q.shape), "bfloat16")] * 2, Output((*self.by_chunk, _TERMS, 64), "float32")
        programs = min(jobs, fw.target(q).multiprocessors)
        plan = Launch("linear.hopper.gradients.gradients", programs, {"jobs": jobs}, outputs, gluon=True)
        plan = dataclasses.replace(plan, registers=_GRADIENT_REGISTERS, descriptors=descriptors)
        q_grad, k_grad, sums = self._launch(plan, (q, k, self.marks, *self.prepared[2:4], *kept))
        return q_grad, k_grad, None, sums
