"""Launches the recurrences' Triton kernels. `PortableScan` has the same methods, and says what they mean."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv, named_strides, next_power_of_2
from xkern.linear.spec import Gradients, Options, Recurrence


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScanConfig:
    """All that the kernels are compiled for. No field changes with a length or the batch."""

    heads: int
    key_heads: int
    dim: int
    v_dim: int
    key_width: int  # `dim`, padded
    chunk: int  # tokens
    columns: int  # of the state, that are taken at once
    doublings: int  # from one token to a chunk
    levels: int  # of the decay between two tokens
    delta: bool
    decays: bool
    by_channel: bool
    normalize: bool
    marked: bool
    unit: int  # strides come in this many elements, which proves them aligned
    bf16: bool
    products: str
    exact_products: str


class _Prepared(NamedTuple):
    p: Array
    t: Array | None
    factors: Array
    wholes: Array
    q_in: Array
    k_in: Array
    k_out: Array


class TritonScan:
    def __init__(self, fw: Framework, x: Recurrence, marks: Array | None, options: Options) -> None:
        qkv, rest = [fw.unit_stride(y) for y in x[:3]], [None if y is None else fw.dense(y) for y in (*x[3:5], marks)]
        self.fw, self.x, self.inputs, self.marks = fw, x, (*qkv, *rest), rest[2]
        (batch, size, key_heads, dim), (_, _, heads, v_dim) = x.q.shape, x.v.shape
        dtype, arch, width = fw.dtype(x.q), fw.target(x.q).arch, next_power_of_2(dim)
        unit, self.arguments = named_strides(q=fw.describe(qkv[0]), k=fw.describe(qkv[1]), v=fw.describe(qkv[2]))
        by_channel = x.g is not None and x.g.ndim == 4
        self.tile = tile = tiles.scan_tile(arch, dtype, width)
        exact = tiles.FP32_PRODUCTS if arch == 90 else "tf32x3"
        self.config = ScanConfig(
            heads=heads, key_heads=key_heads, dim=dim, v_dim=v_dim, key_width=tiles.padded_channels(dim, arch),
            chunk=tile.block_m, columns=tile.block_n, doublings=tile.block_m.bit_length() - 1,
            levels=tile.block_m.bit_length() - 1 if by_channel else 1,
            delta=x.beta is not None, decays=x.g is not None, by_channel=by_channel, normalize=options.normalize_qk,
            marked=marks is not None, unit=unit, bf16=dtype == "bfloat16", exact_products=exact,
            products=exact if dtype == "float32" and not fw.tf32_allowed() else "tf32",
        )  # fmt: skip
        self.arguments |= {"size": size, "scale": np.float32(dim**-0.5 if options.scale is None else options.scale)}
        self.by_chunk = batch, heads, cdiv(size, tile.block_m)
        span = tiles.scan_span(self.by_chunk[2], self._programs(self.config), fw.target(x.q).multiprocessors)
        self.segments = cdiv(self.by_chunk[2], span)
        self.by_segment = (self.segments,) * (self.segments > 1) + (batch, heads)
        self.arguments |= {"sequences": batch * heads, "span": span}
        self.operand_dtype = "bfloat16" if self.config.bf16 else "float32"
        self._walked_back: tuple[Array, Array] | None = None  # a gradient, and its `_grad_terms`

    def _launch(
        self, plan: Launch, inputs: Sequence[Array | None], config: ScanConfig | None = None, **flags: bool
    ) -> list[Array]:
        arguments = {**self.arguments, **plan.arguments, **flags, "cfg": config or self.config}
        return self.fw.launch(dataclasses.replace(plan, arguments=arguments), inputs)

    @functools.cached_property
    def prepared(self) -> _Prepared:
        config, (q, k, _, g, beta, marks), (batch, heads, chunks) = self.config, self.inputs, self.by_chunk
        matrices = Output((*self.by_chunk, config.chunk, config.chunk), self.operand_dtype)
        decayed = Output((*self.x.v.shape[:3], config.dim), self.operand_dtype) if config.by_channel else None
        outputs = (
            matrices,
            matrices if config.delta else None,
            Output((*self.by_chunk, 4, config.chunk), "float32"),
            Output((*self.by_chunk, config.key_width if config.by_channel else 1), "float32"),
            *[decayed] * 3,
        )
        plan = Launch("linear.prepare.prepare", batch * heads * chunks, {}, outputs, 8 if config.by_channel else 4)
        prepared = _Prepared(*self._launch(plan, (q, k, g, beta, marks)))
        return prepared if config.by_channel else prepared._replace(q_in=q, k_in=k, k_out=k)

    def _programs(self, config: ScanConfig) -> int:
        return self.by_chunk[0] * config.heads * cdiv(config.v_dim, config.columns)

    def _kept(self) -> tuple[Output, Output]:
        """Something of each chunk's state, and of each token."""
        states = Output((*self.by_chunk, *self.x.state_shape[2:]), self.operand_dtype)
        return states, Output(self.x.out_shape, self.operand_dtype)

    def _scan(self, state: Array | None, values: bool = True, output: bool = False, keeps: bool = False) -> list[Array]:
        """Its first and last states are those of each segment, as are those of `_scan_back`."""
        x, config = self.prepared, self.config if values else dataclasses.replace(self.config, v_dim=self.config.dim)
        outputs = (
            Output((*self.by_segment, config.dim, config.v_dim), "float32"),
            Output(self.x.out_shape, self.fw.dtype(self.x.v)) if output else None,
            *(self._kept() if keeps else (None, None)),
        )
        programs = self.segments * self._programs(config)
        plan = Launch("linear.scan.forward", programs, {}, outputs, self.tile.warps, self.tile.stages)
        inputs = *x[4:], self.inputs[2], self.marks, *x[:4], None if state is None else self.fw.dense(state)
        return self._launch(plan, inputs, config, GIVEN=state is not None, VALUES=values, OUTPUT=output, KEEPS=keeps)

    def _scan_back(self, state_grad: Array | None, grad: Array, keeps: bool) -> list[Array]:
        x, (states, rows) = self.prepared, self._kept()
        kept = states, rows if self.config.delta else None, Output(self.x.out_shape, self.fw.dtype(self.x.v))
        outputs = Output((*self.by_segment, *self.x.state_shape[2:]), "float32"), *(kept if keeps else [None] * 3)
        programs = self.segments * self._programs(self.config)
        plan = Launch("linear.scan.backward", programs, {}, outputs, self.tile.warps, self.tile.stages)
        inputs = *x[4:], grad, self.marks, *x[:4], None if state_grad is None else self.fw.dense(state_grad)
        return self._launch(plan, inputs, GIVEN=state_grad is not None, KEEPS=keeps)

    def fold(
        self, factors: Array, terms: Array | None, state: Array | None, backwards: bool = False
    ) -> tuple[Array, Array]:
        """Without `terms` it gives the product of the factors."""
        fw, shape = self.fw, tuple((factors if terms is None else terms).shape)
        config, sequences = dataclasses.replace(self.config, v_dim=shape[4], columns=16), shape[1] * shape[2]
        outputs = Output(shape[1:], "float32"), Output(shape, "float32")
        programs, sizes = sequences * cdiv(config.v_dim, config.columns), {"sequences": sequences, "count": shape[0]}
        inputs = [None if y is None else fw.dense(y) for y in (factors, terms, state)]
        flags = {"GIVEN": state is not None, "VALUES": terms is not None, "BACKWARDS": backwards}
        last, firsts = self._launch(Launch("linear.fold.fold", programs, sizes, outputs), inputs, config, **flags)
        return last, firsts

    @functools.cached_property
    def _factors(self) -> Array:
        """Each segment's M."""
        if self.config.delta:
            return self._scan(None, values=False)[0]
        fw, (batch, heads, chunks), span = self.fw, self.by_chunk, self.arguments["span"]
        wholes = fw.pad(self.prepared.wholes, 2, 0, self.segments * span - chunks, 1)
        products = fw.xp.prod(wholes.reshape((batch, heads, self.segments, span)), axis=3)
        return fw.xp.moveaxis(products, 2, 0).reshape((*self.by_segment, 1, 1))

    @functools.cached_property
    def _terms(self) -> Array:
        """Each segment's E."""
        return self._scan(None)[0]

    def _grad_terms(self, grad: Array) -> Array:
        """Each segment's E on the way back. Over ranks, `first_state_grad` and `backward` both need them."""
        if self._walked_back is None or self._walked_back[0] is not grad:
            self._walked_back = grad, self._scan_back(None, grad, False)[0]
        return self._walked_back[1]

    def affine(self) -> tuple[Array, Array]:
        if self.segments == 1:
            return self._factors, self._terms
        factors = self._factors
        product = self.fold(factors, None, None)[0] if self.config.delta else self.fw.xp.prod(factors, axis=0)
        return product, self.fold(factors, self._terms, None)[0]

    def forward(self, state: Array | None) -> tuple[Array, Array]:
        if self.segments == 1:
            last, out, _, _ = self._scan(state, output=True)
            return out, last
        last, firsts = self.fold(self._factors, self._terms, state)
        return self._scan(firsts, output=True)[1], last

    def step(self, state: Array | None) -> tuple[Array, Array]:
        """`forward` for one token that starts no document."""
        config = dataclasses.replace(
            self.config, columns=tiles.STREAMING["state_step"].elements // self.config.key_width
        )
        outputs = Output(self.x.state_shape, "float32"), Output(self.x.out_shape, self.fw.dtype(self.x.v))
        plan = Launch("linear.step.step", self._programs(config), {}, outputs, tiles.STREAMING["state_step"].warps)
        inputs = *self.inputs, None if state is None else self.fw.dense(state)
        last, out = self._launch(plan, inputs, config, GIVEN=state is not None)
        return out, last

    def first_state_grad(self, grad: Array) -> Array:
        own = self._grad_terms(self.fw.dense(grad))
        return own if self.segments == 1 else self.fold(self._factors, own, None, backwards=True)[0]

    def backward(self, state: Array | None, grad: Array, state_grad: Array | None) -> Gradients:
        fw, x, grad, (batch, _, chunks) = self.fw, self.x, self.fw.dense(grad), self.by_chunk
        if self.segments == 1:
            first, state_grads, u_grads, v_grad = self._scan_back(state_grad, grad, True)
        else:
            state, own = self.fold(self._factors, self._terms, state)[1], self._grad_terms(grad)
            first, lasts = self.fold(self._factors, own, state_grad, backwards=True)
            _, state_grads, u_grads, v_grad = self._scan_back(lasts, grad, True)
        _, _, states, updates = self._scan(state, keeps=True)
        outputs = tuple(None if y is None else Output(tuple(y.shape), fw.dtype(y)) for y in (x.q, x.k, x.g, x.beta))
        plan = Launch("linear.gradients.gradients", batch * self.config.key_heads * chunks, {}, outputs, 8)
        grads = self._launch(plan, (*self.inputs, grad, states, state_grads, updates, u_grads))
        return dict(zip(("q", "k", "g", "beta"), grads, strict=True)) | {"v": v_grad, "initial_state": first}
