"""Chooses the one backend that computes all blocks of a pass."""

import dataclasses
from collections.abc import Collection

from xkern import backends
from xkern.attention.backends import table
from xkern.attention.backends.base import Backend
from xkern.attention.problem import Context, Problem, Sizes
from xkern.attention.spec import Operands, Spec
from xkern.framework import Framework

_LARGEST_SOFTCAP = 2.0**64  # it changes no logit that fp32 can tell from its neighbours, and scale / softcap is normal
_MANY_KEYS = 2**16  # fp16 rounds a weight under 2^-25 to zero, so this many may lose 0.2% of the total
_ONE_PAGE = 2**30  # stands for any size of a sequence's only page, so that a new one compiles nothing
# Every backend gets these as blocks and bands. Any other operand or option must be one that it lists.
_SERVED_BY_ALL = frozenset(
    {
        *("q", "k", "v", "k_ids", "sinks", "causal", "scale", "left", "right", "block_size", "backend"),
        *("layout", "seq_len", "joint_len", "strategy", "ulysses_size", "wire"),
        *("top_left", "constant_bias", "q_draws", "k_draws"),
        *("sparse_method", "sparse_threshold", "sparse_stride", "sparse_causal", "sparse_backend"),
    }
)
_DEFAULTS = dataclasses.asdict(Spec())


def offered(fw: Framework) -> tuple[str, ...]:
    names = {kind.name for kind, _ in table.TABLE if not kind.framework_kernel} | set(fw.vendor_kernels)
    return tuple([name for name in backends.ALL_BACKENDS if name in names])


def helpers(name: str) -> str:
    """The backend of the copies and sums that come before attention's own is chosen."""
    return next((kind.helpers for kind, _ in table.TABLE if kind.name == name), "auto")


class Selector:
    """A call's options, bound to the rows of the table that support them."""

    def __init__(self, fw: Framework, operands: Operands, spec: Spec, unwanted: Collection[str] = ()) -> None:
        """`"auto"` passes over the `unwanted` backends, and those that the framework has switched off."""
        self.fw, self._spec, self._name = fw, spec, backends.requested(spec.backend, offered(fw))
        self.target, self.dtype = fw.target(operands.q), fw.dtype(operands.q)
        self.helpers = helpers(self._name)
        uses = {*operands.given(), *(name for name, x in _DEFAULTS.items() if getattr(spec, name) != x)}
        self._uses = frozenset(uses | ({"block_mask"} if spec.sparse_method else set())) - _SERVED_BY_ALL
        self._unwanted = {*unwanted, *fw.switched_off()}
        self._deterministic = spec.deterministic or fw.wants_determinism()
        self._tf32 = self.dtype == "float32" and fw.tf32_allowed()
        # A window that the positions' type cannot exceed is none.
        is_bounded = spec.positions and spec.left < 2 ** (8 * operands.q_ids.dtype.itemsize - 1) - 1
        self._lookback = spec.left if is_bounded else -1
        is_narrow = min(spec.left, spec.reach) >= 0 and spec.left + spec.reach < _MANY_KEYS
        self._watches_underflow = self.dtype == "float16" and not is_narrow
        self._candidates: dict[tuple[object, ...], list[tuple[Backend, table.Condition | None]]] = {}

    def select(self, operands: Operands, sizes: Sizes, context: Context) -> Backend:
        reason = None
        for backend, condition in self.candidates(operands, sizes.keys, context):
            if condition is None or condition(backend.problem, sizes):
                reason = backend.size_obstacle(sizes)
                if reason is None and (condition is None or backend.is_worth_preparing(sizes)):
                    backends.log_choice(backend.name)
                    return backend
        raise backends.refusal(self._name, reason or f"no backend takes {' with '.join(sorted(self._uses))}")

    def candidates(
        self, operands: Operands, keys: int, context: Context
    ) -> list[tuple[Backend, table.Condition | None]]:
        """In order, and without conditions if the backend is named. That raises unless it serves some sizes."""
        (_, _, heads, dim), (_, _, kv_heads, v_dim) = operands.q.shape, operands.v.shape
        bias_heads = 0 if operands.key_bias is None else operands.key_bias.shape[2]
        underflow = self._watches_underflow and keys > _MANY_KEYS
        pages = operands.page_table
        page_size = 0 if pages is None else operands.k.shape[1] if pages.shape[1] > 1 else _ONE_PAGE
        key = context, heads, kv_heads, dim, v_dim, bias_heads, underflow, page_size
        if (known := self._candidates.get(key)) is None:
            spec, uses = self._spec, self._uses
            problem = Problem(
                target=self.target, dtype=self.dtype, uses=uses, context=context,
                heads=heads, whole_heads=context.whole_heads or heads, kv_heads=kv_heads, dim=dim, v_dim=v_dim,
                bias_heads=bias_heads, selected="block_indices" in uses,
                block_size=spec.block_size if uses & {"block_mask", "block_indices"} else 0,
                page_size=page_size, dropout=float(spec.dropout),
                scale=None if "scale_array" in uses else float(dim**-0.5 if spec.scale is None else spec.scale),
                softcap=None if spec.softcap is None else min(float(spec.softcap), _LARGEST_SOFTCAP),
                lookback=self._lookback, deterministic=self._deterministic, tf32=self._tf32,
                learns_bias=context.backward and "bias" in uses and not spec.constant_bias,
                fp16_may_underflow=underflow,
            )  # fmt: skip
            known = self._candidates[key] = self._automatic(problem) if self._name == "auto" else self._named(problem)
        return known

    def _automatic(self, problem: Problem) -> list[tuple[Backend, table.Condition | None]]:
        def is_allowed(kind: type[Backend]) -> bool:
            if kind.framework_kernel and (kind.name in self._unwanted or kind.name not in self.fw.vendor_kernels):
                return False
            return ("deterministic" in kind.supports or not problem.deterministic) and not kind.obstacle(problem)

        return [(kind(self.fw, problem), condition) for kind, condition in table.TABLE if is_allowed(kind)]

    def _named(self, problem: Problem) -> list[tuple[Backend, table.Condition | None]]:
        reasons = {kind: kind.obstacle(problem) for kind, _ in table.TABLE if kind.name == self._name}
        if None not in reasons.values():
            closest = min(reversed(reasons), key=lambda kind: len(problem.uses - kind.supports))
            raise backends.refusal(self._name, str(reasons[closest]))
        return [(kind(self.fw, problem), None) for kind, reason in reasons.items() if reason is None]
