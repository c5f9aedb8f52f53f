"""The recurrences in framework arithmetic, a chunk of tokens at a time.

Within a chunk, let P and A hold the decayed products of queries and of keys with earlier keys. Then, from a state S:

    U = T (beta * (V - K_in S)), with T the inverse of I + beta * A      (linear attention: U = V)
    O = Q_in S + P U
    S = whole * S + K_out^T U

"in" is decayed from the chunk's start, and "out" to its end. Only sums of log decays are exponentiated.
"""

from collections.abc import Iterator
from typing import Any

from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv, next_power_of_2
from xkern.linear.spec import NORM_EPSILON, RESET, Gradients, Options, Recurrence

_CHUNK = 32


class PortableScan:
    """Its arrays are fp32 [chunks, B, H, tokens, channels]. `marks` are -1 for padding, and 1 at a document's start."""

    def __init__(self, fw: Framework, x: Recurrence, marks: Array | None, options: Options) -> None:
        xp, (batch, size, heads, _), dim = fw.xp, x.v.shape, x.q.shape[3]
        self.fw, self.x, self.chunk = fw, x, min(_CHUNK, next_power_of_2(size))
        self.count, self.scale = cdiv(size, self.chunk), dim**-0.5 if options.scale is None else options.scale
        marks = (fw.full((batch, size), 0, "int32", x.q) if marks is None else marks)[:, :, None, None]
        self.real, self.row = marks >= 0, fw.arange(self.chunk, x.q)[None, None, None, :, None]
        self.behind = self.row - self.row.mT
        group = fw.arange(heads, x.q) // (heads // x.q.shape[2])
        (q, self.q_norm), (self.k, self.k_norm) = (
            _normalized(xp, self._split(y)[:, :, group], options.normalize_qk) for y in (x.q, x.k)
        )
        self.unit_q, self.q, self.v = q, q * self.scale, self._split(x.v)
        g = fw.full((batch, size, heads), 0, "float32", x.q) if x.g is None else fw.cast(x.g, "float32")
        g = g if g.ndim == 4 else g[..., None]
        self.forgets = (marks == 1) | (g < RESET)
        self.g = self._split(xp.where(self.forgets, RESET, g))
        self.into, self.out = (xp.exp(y) for y in self._sums(self.chunk))
        self.whole = self.into[..., -1:, :].mT
        self.beta: Array = None if x.beta is None else self._split(x.beta[..., None])
        self.p = xp.where(self.behind == 0, self._dot(self.q, self.k), 0.0) + self._pairs(self.q)
        self.t = None if self.beta is None else self._inverse(self.beta * self._pairs(self.k))

    def _split(self, x: Array) -> Array:
        fw, (batch, size, heads, dim) = self.fw, x.shape
        x = fw.pad(fw.xp.where(self.real, fw.cast(x, "float32"), 0.0), 1, 0, self.count * self.chunk - size)
        return fw.xp.permute_dims(x.reshape((batch, self.count, self.chunk, heads, dim)), (1, 0, 3, 2, 4))

    def _join(self, x: Array) -> Array:
        _, batch, heads, _, dim = x.shape
        x = self.fw.xp.permute_dims(x, (1, 0, 3, 2, 4)).reshape((batch, -1, heads, dim))
        return self.fw.xp.where(self.real, x[:, : self.real.shape[1]], 0.0)

    def _times(self, a: Array, b: Array) -> Array:
        return self.fw.einsum("...ik,...kj->...ij", a, b)

    def _dot(self, a: Array, b: Array) -> Array:
        return self.fw.xp.sum(a * b, axis=-1, keepdims=True)

    def _sums(self, block: int) -> tuple[Array, Array]:
        """The log decay from each block's start through a token, and from after a token to its block's end."""
        xp, g = self.fw.xp, self.g.reshape((*self.g.shape[:3], -1, block, self.g.shape[4]))
        later = xp.flip(self.fw.pad(g[..., 1:, :], 4, 0, 1), axis=4)
        sums = xp.cumulative_sum(g, axis=4), xp.flip(xp.cumulative_sum(later, axis=4), axis=4)
        return sums[0].reshape(self.g.shape), sums[1].reshape(self.g.shape)

    def _halves(self) -> Iterator[tuple[int, Array]]:
        """Each size of half a block, and the pairs of a token in a block's second half with one in its first."""
        for half in (1 << n for n in range(self.chunk.bit_length() - 1)):
            yield half, (self.row // half == self.row.mT // half + 1) & (self.row // half % 2 == 1)

    def _levels(self) -> Iterator[tuple[Array, Array | float]]:
        """The decay from token j to a later i is the sum over these of `weight[i, j] * factor[i] * factor[j]`."""
        xp = self.fw.xp
        if self.g.shape[4] == 1:
            sums = xp.cumulative_sum(xp.where(self.behind > 0, self.g, 0.0), axis=3)
            yield xp.where(self.behind > 0, xp.exp(sums), 0.0), 1.0
            return
        for half, pairs in self._halves():
            yield self.fw.cast(pairs, "float32"), xp.exp(xp.where(self.row // half % 2 == 1, *self._sums(half)))

    def _pairs(self, rows: Array) -> Array:
        return sum(weight * self._times(rows * factor, (self.k * factor).mT) for weight, factor in self._levels())

    def _inverse(self, lower: Array) -> Array:
        """Of I + lower, by substitution in blocks that double. Repeated squaring would be ruined by identical keys."""
        inverse = self.fw.xp.zeros_like(lower) + self.fw.cast(self.behind == 0, "float32")
        for _, pairs in self._halves():
            corner = self.fw.xp.where(pairs, lower, 0.0)
            inverse = inverse - self._times(inverse, self._times(corner, inverse))
        return inverse

    def _scan(self, state: Array, v: Array | None, keeps: bool) -> tuple[Array, Any]:
        """The last state and, if it `keeps` them, each chunk's first state and U. Without `v`, the values are 0."""
        k_in, k_out = self.k * self.into, (self.k * self.out).mT

        def step(state: Array, n: Any) -> tuple[Array, tuple[Array, ...]]:
            u = 0.0 if v is None else v[n]
            if self.t is not None:
                u = self._times(self.t[n], self.beta[n] * (u - self._times(k_in[n], state)))
            return self.whole[n] * state + self._times(k_out[n], u), (state, u) if keeps else ()

        return self.fw.scan(step, state, self.count)

    def _scan_back(self, state_grad: Array, grad: Array, keeps: bool) -> tuple[Array, Any]:
        """Likewise, the gradients of each chunk's last state, and of what T multiplies."""
        q_in, k_in, k_out = (self.q * self.into).mT, (self.k * self.into).mT, self.k * self.out

        def step(later: Array, turn: Any) -> tuple[Array, tuple[Array, ...]]:
            n = self.count - 1 - turn
            u_grad = self._times(self.p[n].mT, grad[n]) + self._times(k_out[n], later)
            earlier = self.whole[n] * later + self._times(q_in[n], grad[n])
            if self.t is not None:
                u_grad = self._times(self.t[n].mT, u_grad)
                earlier = earlier - self._times(k_in[n], self.beta[n] * u_grad)
            return earlier, (later, u_grad) if keeps else ()

        first, kept = self.fw.scan(step, state_grad, self.count)
        return first, [self.fw.xp.flip(x, axis=0) for x in kept]

    def _or_zeros(self, state: Array | None) -> Array:
        return self.fw.full(self.x.state_shape, 0, "float32", self.v) if state is None else state

    def affine(self) -> tuple[Array, Array]:
        """M and E, where the last state is `M first + E`. Without the delta rule, M is [B, H, 1, 1]."""
        fw, term = self.fw, self._scan(self._or_zeros(None), self.v, False)[0]
        if self.t is None:
            return fw.xp.prod(self.whole, axis=0), term
        row = fw.arange(term.shape[2], term)[None, None, :, None]
        identity = fw.xp.zeros_like(term[..., :1]) + fw.cast(row == row.mT, "float32")
        return self._scan(identity, None, False)[0], term

    def fold(self, factors: Array, terms: Array, state: Array | None, backwards: bool = False) -> tuple[Array, Array]:
        """From each piece's M and E, the state after all pieces and those before each. Gradients go `backwards`."""
        fw, count = self.fw, len(terms)

        def step(state: Array, turn: Any) -> tuple[Array, tuple[Array]]:
            n = count - 1 - turn if backwards else turn
            factor = factors[n].mT if backwards else factors[n]
            return (factor * state if factor.shape[-1] == 1 else fw.exact_matmul(factor, state)) + terms[n], (state,)

        zeros = fw.full(terms.shape[1:], 0, "float32", self.v)
        last, (firsts,) = fw.scan(step, zeros if state is None else zeros + state, count)
        return last, fw.xp.flip(firsts, axis=0) if backwards else firsts

    def forward(self, state: Array | None) -> tuple[Array, Array]:
        last, (states, u) = self._scan(self._or_zeros(state), self.v, True)
        out = self._join(self._times(self.q * self.into, states) + self._times(self.p, u))
        return self.fw.cast(out, self.fw.dtype(self.x.v)), last

    def first_state_grad(self, grad: Array) -> Array:
        """From the outputs alone."""
        return self._scan_back(self._or_zeros(None), self._split(grad), False)[0]

    def backward(self, state: Array | None, grad: Array, state_grad: Array | None) -> Gradients:
        xp, times, q, k, grad = self.fw.xp, self._times, self.q, self.k, self._split(grad)
        _, (states, u) = self._scan(self._or_zeros(state), self.v, True)
        first_grad, (state_grads, u_grad) = self._scan_back(self._or_zeros(state_grad), grad, True)
        q_grad, k_grad = times(grad, states.mT) * self.into, times(u, state_grads.mT) * self.out
        # Those of the log decay's sums from the chunk's start through a token, and from after it to the end.
        through, after = q * q_grad, k * k_grad
        grads, p_grad = {"initial_state": first_grad}, times(grad, u.mT)
        if self.beta is not None:
            read, a_grad = times(u_grad, states.mT) * self.into, -times(u_grad, u.mT)
            beta_grad = self._dot(u_grad, self.v) - self._dot(k, read)
            k_grad, through = k_grad - self.beta * read, through - self.beta * read * k
        for weight, factor in self._levels():
            q_part = times(weight * p_grad, k * factor) * factor
            columns = times((weight * p_grad).mT, q * factor) * factor
            if self.beta is not None:
                rows = times(weight * a_grad, k * factor) * factor
                columns = columns + times((self.beta * weight * a_grad).mT, k * factor) * factor
                beta_grad = beta_grad + self._dot(k, rows)
                k_grad, through = k_grad + self.beta * rows, through + self.beta * rows * k
            q_grad, k_grad, through = q_grad + q_part, k_grad + columns, through + q * q_part - k * columns
        own = self._dot(grad, u)
        grads["q"] = self._for_key_heads((q_grad + own * k) * self.scale, self.unit_q, self.q_norm)
        grads["k"] = self._for_key_heads(k_grad + own * q, k, self.k_norm)
        grads["v"] = self._join(u_grad if self.beta is None else self.beta * u_grad)
        if self.beta is not None:
            grads["beta"] = self._join(beta_grad)[..., 0]
        if self.x.g is not None:
            g_grad = xp.flip(xp.cumulative_sum(xp.flip(through, axis=3), axis=3), axis=3)
            g_grad = g_grad + self.fw.pad(xp.cumulative_sum(after[..., :-1, :], axis=3), 3, 1, 0)
            g_grad = self._join(g_grad + (self.whole * self._dot(states, state_grads)).mT)
            g_grad = xp.where(self.forgets, 0.0, g_grad)
            grads["g"] = g_grad if self.x.g.ndim == 4 else xp.sum(g_grad, axis=3)
        return grads

    def _for_key_heads(self, grad: Array, unit: Array, norm: Array | None) -> Array:
        grad = self._join(grad if norm is None else (grad - unit * self._dot(unit, grad)) / norm)
        return self.fw.xp.sum(grad.reshape((*self.x.q.shape[:3], -1, grad.shape[3])), axis=3)


def _normalized(xp: Any, x: Array, is_wanted: bool) -> tuple[Array, Array | None]:
    norm = xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + NORM_EPSILON) if is_wanted else None
    return x if norm is None else x / norm, norm
