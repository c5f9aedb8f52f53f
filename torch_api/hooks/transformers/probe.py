"""Finds out by experiment whether a model gives the stock result when each rank sees only some of the tokens.

It does if, apart from attention, it treats each token alone, by its id and its position id. So the model runs on a
short made-up row, with attention replaced by a step that mixes nothing. The row holds the same tokens twice, in two
orders, with a spare one between them.
"""

import contextlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_api.hooks.transformers import rotary, user_hooks
from torch_api.hooks.transformers.batch import IGNORED_LABEL
from torch_api.hooks.transformers.trials import (
    COUNTS,
    FIRST_ID,
    MIXES,
    NO_ATTENTION,
    NanForCounting,
    differ,
    refusal,
    singles_out,
    without_traces,
)

_HALF = 18
_ORDER = [*range(_HALF), _HALF, *((7 * n + 5) % _HALF for n in range(_HALF))]
_LENGTH, _SPARE = len(_ORDER), _HALF  # a prime length, so that the token axis can be told by its size

attention_inputs: ContextVar[list[Tensor] | None] = ContextVar("attention_inputs", default=None)  # set in a probe


class _Run(NamedTuple):
    by_token: list[Tensor]  # each [tokens, ...]: q, k and v of every layer, and then the outputs
    others: dict[str, Any]  # the outputs without a token axis
    first: str  # the name of the main output


class Probe:
    """Each check raises `NotImplementedError` with the reason."""

    def __init__(
        self, model: Any, forward: Callable[..., Any], flags: Mapping[str, Any], like: Tensor, last_position: int
    ) -> None:
        """`like` is the real call's `input_ids` or `inputs_embeds`, and `flags` are its other plain arguments."""
        self.model, self.forward, self.flags, self.like, self.last = model, forward, flags, like, last_position
        order = torch.tensor([_ORDER], device=like.device)
        self.ids = (order + FIRST_ID) % getattr(model.config.get_text_config(), "vocab_size", _LENGTH)
        self.positions = order % (last_position + 1)
        self.rest = [n for n in range(_LENGTH) if n != _SPARE]

    def check_tokens(self) -> list[str]:
        """Returns the names of the side outputs that sum up a row, such as `pooler_output`."""
        # The caller made the shard, so a hook that reads it gets what the model was given.
        with user_hooks.refusing_picks([*self.model.modules()][1:], _LENGTH, may_read=True):
            plain = self._run()
        if plain.first in plain.others:
            raise self._refusal(
                f"its {plain.first} are not one for each token, so each rank would sum up its own shard"
            )
        # A NaN also gets through a gate that is still zero, whose gradient would be wrong all the same.
        if self._spoils(self._run(poisoned=True, training=True), plain):
            raise self._refusal(MIXES)
        second = [_SPARE + 1 + _ORDER[_SPARE + 1 :].index(n) for n in range(_HALF)]
        halves = ([x[half] for x in plain.by_token] for half in (slice(_HALF), second))
        if differ(*halves) or singles_out(self.model, self._run_copies):
            raise self._refusal("a token's result depends on its index in the shard, and not on position_ids alone")
        with NanForCounting(_LENGTH):
            if self._spoils(self._run(), plain):
                raise self._refusal(COUNTS)
        for name, x in plain.others.items():
            if x.ndim == 0:
                raise self._refusal(f"its {name} would come from one rank's tokens alone")
        return list(plain.others)

    def check_last_position(self) -> None:
        far = self.positions.clone()
        far[0, _SPARE] = self.last
        if differ(*([x[self.rest] for x in self._run(position_ids=p).by_token] for p in (self.positions, far))):
            raise self._refusal("a token's result depends on the last position in the shard")

    def check_default_positions(self, gaps: bool) -> None:
        ids = self.ids[:, : min(self.last + 1, _LENGTH)]
        counted = torch.arange(ids.shape[1], device=ids.device)[None]
        row: dict[str, Any] = {"ids": ids, "attention_mask": (counted >= gaps).long()}
        if differ(*([x[gaps:] for x in self._run(**row, position_ids=p).by_token] for p in (None, counted))):
            raise self._refusal(
                "its own positions do not simply count from 0; give them to shard_batch as position_ids"
            )

    def check_loss(self) -> None:
        shifted = torch.nn.functional.pad(self.ids, (-1, 1), value=IGNORED_LABEL)
        twice_as_many = shifted.new_tensor(2 * (_LENGTH - 1))

        def loss(**arguments: Any) -> Tensor:
            return self._run(labels=self.ids, **arguments).others["loss"].float()

        nothing = torch.full_like(shifted, IGNORED_LABEL)
        if loss(shift_labels=nothing, num_items_in_batch=twice_as_many, training=True) != 0:
            raise self._refusal("its loss is not a sum over the tokens of shift_labels, as with a balancing loss")
        if not torch.allclose(2 * loss(shift_labels=shifted, num_items_in_batch=twice_as_many), loss(), rtol=0.02):
            raise self._refusal("its loss is not a sum over tokens divided by num_items_in_batch")

    def _refusal(self, reason: str) -> NotImplementedError:
        return refusal(self.model, reason)

    def _spoils(self, run: _Run, plain: _Run) -> bool:
        spoilt = [torch.stack([x[self.rest].isnan().any() for x in side.by_token]).any() for side in (run, plain)]
        return bool(spoilt[0] & ~spoilt[1])

    def _run_copies(self, token: int) -> list[Tensor]:
        copies = [token] * _LENGTH
        return self._run(self.ids[:, copies], position_ids=self.positions[:, copies]).by_token

    def _run(self, ids: Tensor | None = None, poisoned: bool = False, training: bool = False, **arguments: Any) -> _Run:
        """`training` leaves the model in its mode; otherwise it runs without dropout."""
        ids, seen = self.ids if ids is None else ids, list[Tensor]()
        arguments = {**self.flags, "position_ids": self.positions, "use_cache": False, "return_dict": True, **arguments}
        with contextlib.ExitStack() as stack:
            stack.enter_context(without_traces(self.model, self.like.device, training))
            stack.callback(attention_inputs.reset, attention_inputs.set(seen))
            stack.callback(rotary.known_last.reset, rotary.known_last.set(self.last))
            try:
                if self.like.is_floating_point():
                    rows = torch.randn(
                        FIRST_ID + _LENGTH, self.like.shape[-1], generator=torch.Generator().manual_seed(0)
                    )
                    embedded = rows.to(self.like)[ids]
                    arguments["inputs_embeds"] = _with_nan(embedded) if poisoned else embedded
                else:
                    arguments["input_ids"] = ids
                    if poisoned:
                        embedding = self.model.get_input_embeddings()
                        stack.enter_context(embedding.register_forward_hook(lambda _module, _ids, x: _with_nan(x)))
                outputs = self.forward(self.model, **arguments)
            except (NotImplementedError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise self._refusal(f"it fails on a row of text with position_ids: {error!r}") from error
        if not seen:
            raise self._refusal(NO_ATTENTION)
        return _sorted(outputs, [x.movedim(2, 0) for x in seen], ids.shape[1])


def _sorted(outputs: Any, by_token: list[Tensor], length: int) -> _Run:
    named = (
        outputs
        if isinstance(outputs, Mapping)
        else dict(enumerate(outputs if isinstance(outputs, tuple) else [outputs]))
    )
    floats = {str(name): x for name, x in named.items() if isinstance(x, Tensor) and x.is_floating_point()}
    by_token += [x.movedim(x.shape.index(length, 1), 0) for x in floats.values() if length in x.shape[1:]]
    others = {name: x for name, x in floats.items() if length not in x.shape[1:]}
    return _Run(by_token, others, next((name for name, x in floats.items() if x.ndim), ""))


def _with_nan(embedded: Tensor) -> Tensor:
    spoilt = embedded.clone()
    spoilt[:, _SPARE] = torch.nan
    return spoilt
