"""The short causal convolution on one piece of a sequence, in Triton and in framework arithmetic.

`numbers` counts each token's document, and is -1 for padding. The state stands for the inputs just before the first
real token, and belongs to that token's document.
"""

import dataclasses

from xkern.backends import choose
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv, named_strides
from xkern.linear.spec import Convolution, Gradients, Options
from xkern.ops.sum_rows import sum_rows

_WIDEST_KERNEL = 8  # a thread holds four numbers for each weight of each of its channels


def bounds_of(fw: Framework, numbers: Array) -> Array:
    """int32 [B, 2]: the first and the last real token, or 0 and -1."""
    xp, index = fw.xp, fw.arange(numbers.shape[1], numbers)[None]
    last = xp.max(xp.where(numbers >= 0, index, -1), axis=1)
    first = xp.min(xp.where(numbers >= 0, index, numbers.shape[1]), axis=1)
    return fw.cast(xp.stack([xp.where(last < 0, 0, first), last], axis=1), "int32")


def take_rows(fw: Framework, x: Array, index: Array) -> Array:
    """From each sequence of [B, S, ...], the rows that [B, n] names, or the nearest ones."""
    return x[fw.arange(x.shape[0], x)[:, None], fw.xp.clip(index, 0, x.shape[1] - 1)]


def convolver(fw: Framework, x: Convolution, numbers: Array | None, options: Options) -> "_Portable | _Triton":
    obstacle = f"its weights are at most {_WIDEST_KERNEL} wide" if x.weight.shape[1] > _WIDEST_KERNEL else None
    kind = _Triton if choose(options.backend, fw.target(x.x), obstacle) == "triton" else _Portable
    return kind(fw, x, numbers, options.activation == "silu")


class _Portable:
    def __init__(self, fw: Framework, x: Convolution, numbers: Array | None, silu: bool) -> None:
        xp, (batch, size, _), self.width = fw.xp, x.x.shape, x.weight.shape[1]
        self.fw, self.x, self.silu, self.weight = fw, x, silu, fw.cast(x.weight, "float32").mT[:, None, None]
        self.numbers = fw.full((batch, size), 0, "int32", x.x) if numbers is None else numbers
        bounds = bounds_of(fw, self.numbers)
        self.first, self.last, self.token = bounds[:, :1], bounds[:, 1:], fw.arange(size, x.x)[None]
        self.slot, self.is_real = fw.arange(self.width - 1, x.x)[None], (self.numbers >= 0)[..., None]
        state = fw.full(x.state_shape, 0, "float32", x.x) if x.initial_state is None else x.initial_state
        self.inputs = xp.concat([fw.cast(state, "float32"), fw.cast(x.x, "float32")], axis=1)

    def _document(self, position: Array) -> Array:
        """A row without real tokens counts as one document, so that it keeps its state."""
        xp = self.fw.xp
        number = take_rows(self.fw, self.numbers, xp.maximum(position, self.first))
        return xp.where(position >= self.numbers.shape[1], -1, xp.where((self.last < 0) & (position < 0), 0, number))

    def _tap(self, position: Array, document: Array) -> Array:
        """The inputs at these positions, as tokens of these documents see them."""
        xp = self.fw.xp
        index = xp.where(position < self.first, position - self.first, position) + self.width - 1
        seen = (document >= 0) & (self._document(position) == document)
        return xp.where(seen[..., None], take_rows(self.fw, self.inputs, index), 0.0)

    def _taps(self) -> list[Array]:
        return [self._tap(self.token + j + 1 - self.width, self.numbers) for j in range(self.width)]

    def _sum(self, taps: list[Array]) -> Array:
        bias = 0.0 if self.x.bias is None else self.fw.cast(self.x.bias, "float32")[None, None]
        return sum((self.weight[j] * tap for j, tap in enumerate(taps)), bias)

    def forward(self) -> tuple[Array, Array]:
        fw, total = self.fw, self._sum(self._taps())
        total = total / (1 + fw.xp.exp(-total)) if self.silu else total
        state = self._tap(self.last + self.slot + 2 - self.width, self._document(self.last))
        return fw.cast(fw.xp.where(self.is_real, total, 0.0), fw.dtype(self.x.x)), fw.cast(state, fw.dtype(self.x.x))

    def backward(self, grad: Array, state_grad: Array | None) -> Gradients:
        fw, xp, taps = self.fw, self.fw.xp, self._taps()
        grad = xp.where(self.is_real, fw.cast(grad, "float32"), 0.0)
        if self.silu:
            gate = 1 / (1 + xp.exp(-(total := self._sum(taps))))
            grad = grad * gate * (1 + total * (1 - gate))

        def input_grad(position: Array) -> Array:
            document, total = self._document(position), 0.0
            for j in range(self.width):
                token = position + self.width - 1 - j
                reads = (token >= self.first) & (self._document(token) == document)
                total = total + self.weight[j] * xp.where(reads[..., None], take_rows(fw, grad, token), 0.0)
            if state_grad is None or self.width == 1:
                return total
            slot = position - self.last + self.width - 2
            stays = (slot >= 0) & (slot < self.width - 1) & (document == self._document(self.last))
            return total + xp.where(stays[..., None], take_rows(fw, fw.cast(state_grad, "float32"), slot), 0.0)

        return {
            "x": xp.where(self.is_real, input_grad(self.token), 0.0),
            "weight": xp.stack([xp.sum(grad * tap, axis=(0, 1)) for tap in taps], axis=1),
            "bias": xp.sum(grad, axis=(0, 1)),
            "initial_state": input_grad(self.first + self.slot + 1 - self.width),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvConfig:
    channels: int
    width: int
    block_m: int
    block_n: int
    unit: int  # strides come in this many elements, which proves them aligned
    numbered: bool
    biased: bool
    given: bool  # whether there is a state
    silu: bool


class _Triton:
    def __init__(self, fw: Framework, x: Convolution, numbers: Array | None, silu: bool) -> None:
        rows, (batch, size, channels), width = fw.unit_stride(x.x), x.x.shape, x.weight.shape[1]
        state, bounds = x.initial_state if width > 1 else None, None if numbers is None else bounds_of(fw, numbers)
        self.inputs = rows, *(None if y is None else fw.dense(y) for y in (x.weight, x.bias, state, numbers, bounds))
        self.fw, self.x, self.tile = fw, x, tiles.conv_tile(fw.target(rows).arch, False)
        self.span = tiles.conv_span(fw.target(rows).arch, batch * size * channels)
        unit, strides = named_strides(x=fw.describe(rows))
        self.config = ConvConfig(
            channels=channels, width=width, block_m=self.tile.block_m,
            block_n=self.tile.block_n, unit=unit, numbered=numbers is not None, biased=x.bias is not None,
            given=state is not None, silu=silu,
        )  # fmt: skip
        self.arguments = strides | {"size": size, "span": self.span, "cfg": self.config}

    def forward(self) -> tuple[Array, Array]:
        fw, x, (batch, size, channels) = self.fw, self.x, self.x.x.shape
        state = Output(x.state_shape, fw.dtype(x.x)) if self.config.width > 1 else None
        programs = batch * cdiv(size, self.span) * cdiv(channels, self.tile.block_n)
        outputs = Output(x.out_shape, fw.dtype(x.x)), state
        out, last = fw.launch(
            Launch("linear.conv.forward", programs, self.arguments, outputs, self.tile.warps), self.inputs
        )
        return out, fw.full(x.state_shape, 0, fw.dtype(x.x), x.x) if last is None else last

    def backward(self, grad: Array, state_grad: Array | None) -> Gradients:
        fw, x, (batch, size, channels), width = self.fw, self.x, self.x.x.shape, self.config.width
        config = dataclasses.replace(self.config, block_m=tiles.conv_tile(fw.target(x.x).arch, True).block_m)
        parts = batch * cdiv(size + width - 1, self.span)
        state_grad = None if state_grad is None or width == 1 else fw.dense(state_grad)
        outputs = (
            Output(x.out_shape, fw.dtype(x.x)),
            Output(x.state_shape, "float32") if self.config.given else None,
            Output((1, parts, (width + 1) * channels), "float32"),
        )
        arguments = self.arguments | {"STATE_GRAD": state_grad is not None, "cfg": config}
        plan = Launch(
            "linear.conv.backward", parts * cdiv(channels, self.tile.block_n), arguments, outputs, self.tile.warps
        )
        x_grad, first_grad, terms = fw.launch(plan, (*self.inputs, fw.dense(grad), state_grad))
        sums = sum_rows(fw, terms, (width + 1, channels), "float32")
        first_grad = fw.full(x.state_shape, 0, "float32", x.x) if first_grad is None else first_grad
        return {"x": x_grad, "weight": sums[:width].mT, "bias": sums[width], "initial_state": first_grad}
