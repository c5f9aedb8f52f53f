"""Launches the recurrences' Triton kernels. `PortableScan` has the same methods, and says what they mean."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv, named_strides, next_power_of_2
from xkern.linear.spec import Gradients, Options, Recurrence

FACTORS = 8  # for each token, as `kernels/linear/chunks.py` lists them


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
    channels: int  # of the keys, whose gradients one program takes
    members: int  # the heads that one program prepares
    stages: int
    doublings: int  # from one token to a chunk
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
        self.fw, self.x = fw, x
        qkv, rest = [*map(self._readable, x[:3])], [None if y is None else fw.dense(y) for y in (*x[3:5], marks)]
        self.inputs, self.marks = (*qkv, *rest), rest[2]
        (batch, size, key_heads, dim), (_, _, heads, v_dim) = x.q.shape, x.v.shape
        dtype, arch = fw.dtype(x.q), fw.target(x.q).arch
        unit, self.arguments = named_strides(q=fw.describe(qkv[0]), k=fw.describe(qkv[1]), v=fw.describe(qkv[2]))
        by_channel = x.g is not None and x.g.ndim == 4
        self.tile = tile = self._tile()
        exact = tiles.FP32_PRODUCTS if arch == 90 else "tf32x3"
        self.config = ScanConfig(
            heads=heads, key_heads=key_heads, dim=dim, v_dim=v_dim, key_width=tiles.padded_channels(dim, arch),
            chunk=tile.block_m, columns=tile.block_n, doublings=tile.block_m.bit_length() - 1,
            channels=tiles.padded_channels(1, arch), stages=tile.stages,
            members=tiles.prepared_heads(heads // key_heads, x.beta is not None),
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

    def _readable(self, x: Array) -> Array:
        return self.fw.unit_stride(x)

    def _tile(self) -> tiles.AttentionTile:
        q = self.x.q
        return tiles.scan_tile(self.fw.target(q).arch, self.fw.dtype(q), next_power_of_2(q.shape[3]))

    def _launch(
        self, plan: Launch, inputs: Sequence[Array | None], config: ScanConfig | None = None, **flags: bool
    ) -> list[Array]:
        arguments = {**self.arguments, **plan.arguments, **flags, "cfg": config or self.config}
        return self.fw.launch(dataclasses.replace(plan, arguments=arguments), inputs)

    @functools.cached_property
    def prepared(self) -> _Prepared:
        config, (q, k, _, g, beta, marks), (batch, _, chunks) = self.config, self.inputs, self.by_chunk
        matrices = Output((*self.by_chunk, config.chunk, config.chunk), self.operand_dtype)
        decayed = Output((*self.x.v.shape[:3], config.dim), self.operand_dtype) if config.by_channel else None
        outputs = (
            matrices,
            matrices if config.delta else None,
            Output((*self.by_chunk, FACTORS, config.chunk), "float32"),
            Output((*self.by_chunk, 1, config.key_width), "float32"),
            *[decayed] * 3,
        )
        plan = Launch("linear.prepare.prepare", batch * config.heads // config.members * chunks, {}, outputs)
        prepared = _Prepared(*self._launch(plan, (q, k, g, beta, marks)))
        return prepared if config.by_channel else prepared._replace(q_in=q, k_in=k, k_out=k)

    def _programs(self, config: ScanConfig) -> int:
        return self.by_chunk[0] * config.heads * cdiv(config.v_dim, config.columns)

    def _walk(self, plan: Launch, arrays: dict[str, Any], config: ScanConfig) -> list[Array]:
        """`arrays` has the inputs after the prepared ones, and then the outputs, by the kernel's names for them."""
        x, inputs = self.prepared, list(arrays.values())[: -len(plan.outputs)]
        return self._launch(plan, (*x[4:], self.marks, *x[:4], *inputs), config)

    def _run(
        self, kernel: str, inputs: Any, outputs: Any, config: ScanConfig, ways: int = 1, **flags: bool
    ) -> list[Array]:
        programs, tile = ways * self.segments * self._programs(config), self.tile
        plan = Launch(kernel, programs, flags, tuple(outputs.values()), tile.warps, tile.stages)
        dense = {name: x if x is None or name == "v" else self.fw.dense(x) for name, x in inputs.items()}
        return self._walk(plan, dense | outputs, config)

    def _scan(self, state: Array | None, values: bool = True, output: bool = False) -> list[Array]:
        """Its first and last states are those of each segment, as are those of the other walks."""
        config = self.config if values else dataclasses.replace(self.config, v_dim=self.config.dim)
        outputs = {
            "last": Output((*self.by_segment, config.dim, config.v_dim), "float32"),
            "out": Output(self.x.out_shape, self.fw.dtype(self.x.v)) if output else None,
        }
        flags = {"GIVEN": state is not None, "VALUES": values, "OUTPUT": output}
        return self._run("linear.scan.forward", {"v": self.inputs[2], "first": state}, outputs, config, 1, **flags)

    def _scan_back(self, grad: Array) -> Array:
        first = Output((*self.by_segment, *self.x.state_shape[2:]), "float32")
        return self._run("linear.scan.backward", {"grad": grad}, {"first_grad": first}, self.config)[0]

    def _both_ways(self, state: Array | None, grad: Array, state_grad: Array | None) -> list[Array]:
        ends, rows = Output((*self.by_segment, *self.x.state_shape[2:]), "float32"), self.x.out_shape
        states = Output((*self.by_chunk, self.config.v_dim, self.config.dim), self.operand_dtype)
        inputs = {"v": self.inputs[2], "first": state, "grad": grad, "last_grad": state_grad}
        outputs = {"last": ends, "states": states, "updates": Output(rows, self.operand_dtype)}
        outputs |= {"first_grad": ends, "state_grads": states, "v_grad": Output(rows, self.fw.dtype(self.x.v))}
        flags = {"GIVEN": state is not None, "GRAD_GIVEN": state_grad is not None}
        return self._run("linear.scan.both_ways", inputs, outputs, self.config, 2, **flags)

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
        last, firsts = self._launch(Launch("linear.fold.fold", programs, sizes, outputs, 8, 4), inputs, config, **flags)
        return last, firsts

    @functools.cached_property
    def _factors(self) -> Array:
        """Each segment's M."""
        if self.config.delta:
            return self._scan(None, values=False)[0]
        fw, (batch, heads, chunks), span = self.fw, self.by_chunk, self.arguments["span"]
        wholes = fw.pad(self.prepared.wholes[..., 0, 0], 2, 0, self.segments * span - chunks, 1)
        products = fw.xp.prod(wholes.reshape((batch, heads, self.segments, span)), axis=3)
        return fw.xp.moveaxis(products, 2, 0).reshape((*self.by_segment, 1, 1))

    @functools.cached_property
    def _terms(self) -> Array:
        """Each segment's E."""
        return self._scan(None)[0]

    def _grad_terms(self, grad: Array) -> Array:
        """Each segment's E on the way back. Over ranks, `first_state_grad` and `backward` both need them."""
        if self._walked_back is None or self._walked_back[0] is not grad:
            self._walked_back = grad, self._scan_back(grad)
        return self._walked_back[1]

    def affine(self) -> tuple[Array, Array]:
        if self.segments == 1:
            return self._factors, self._terms
        factors = self._factors
        product = self.fold(factors, None, None)[0] if self.config.delta else self.fw.xp.prod(factors, axis=0)
        return product, self.fold(factors, self._terms, None)[0]

    def forward(self, state: Array | None) -> tuple[Array, Array]:
        if self.segments == 1:
            last, out = self._scan(state, output=True)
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
        own = self._grad_terms(self._readable(self.fw.dense(grad)))
        return own if self.segments == 1 else self.fold(self._factors, own, None, backwards=True)[0]

    def _gradients(self, *kept: Array) -> tuple[Array, Array, Array | None, Array]:
        """Those of q, k and a decay for each channel, and the terms of the others."""
        fw, x, config, (q, k, _, g, _, marks) = self.fw, self.x, self.config, self.inputs
        programs, blocks = self.by_chunk[0] * config.key_heads * self.by_chunk[2], cdiv(config.dim, config.channels)
        result = Output(tuple(x.q.shape), fw.dtype(q))
        outputs = (
            *[result._replace(dtype=self.operand_dtype) if config.normalize else result] * 2,
            Output(tuple(x.g.shape), fw.dtype(x.g)) if x.g is not None and config.by_channel else None,
            Output((*self.by_chunk, 3 * blocks, config.chunk), "float32"),
        )
        plan = Launch("linear.gradients.gradients", programs * blocks, {}, outputs)
        inputs, columns = (q, k, g, marks, *self.prepared[2:4], *kept), max(config.columns, config.channels)
        q_grad, k_grad, g_grad, sums = self._launch(plan, inputs, dataclasses.replace(config, columns=columns))

        def through_norm(name: str, rows: Array, grad: Array) -> Array:
            strides = {f"x_{axis}": self.arguments[f"{name}_{axis}"] for axis in "bsh"}
            plan = Launch("linear.gradients.through_norm", programs, strides, (result,))
            return self._launch(plan, (rows, grad, marks), dataclasses.replace(config, heads=config.key_heads))[0]

        if config.normalize:
            q_grad, k_grad = through_norm("q", q, q_grad), through_norm("k", k, k_grad)
        return q_grad, k_grad, g_grad, sums

    def backward(self, state: Array | None, grad: Array, state_grad: Array | None) -> Gradients:
        fw, x, grad = self.fw, self.x, self._readable(self.fw.dense(grad))
        if self.segments == 1:
            _, states, updates, first, state_grads, v_grad = self._both_ways(state, grad, state_grad)
        else:
            firsts, own = self.fold(self._factors, self._terms, state)[1], self._grad_terms(grad)
            first, lasts = self.fold(self._factors, own, state_grad, backwards=True)
            _, states, updates, _, state_grads, v_grad = self._both_ways(firsts, grad, lasts)
        q_grad, k_grad, g_grad, sums = self._gradients(grad, states, state_grads, updates, v_grad)
        grads = {"q": q_grad, "k": k_grad, "v": v_grad, "initial_state": first, "g": g_grad}
        gates = [y if y is not None and y.ndim == 3 else None for y in (x.g, x.beta)]
        if any(y is not None for y in gates):
            outputs = tuple(None if y is None else Output(tuple(y.shape), fw.dtype(y)) for y in gates)
            plan = Launch("linear.gradients.finish", math.prod(self.by_chunk), {"TERMS": sums.shape[3]}, outputs, 1)
            of_g, grads["beta"] = self._launch(plan, (sums, self.inputs[3], self.marks))
            grads["g"] = of_g if g_grad is None else g_grad
        return grads
