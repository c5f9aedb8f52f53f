"""Finds out by experiment where a decoder gives the stock result from a shard of the tokens.

It runs on a short made-up row, with attention replaced by a step that mixes nothing: whole, and then as one shard that
holds all the tokens, shuffled. The values must agree, a NaN must stay in its token, and the watch must not object.
"""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_api.hooks.transformers import embeddings
from torch_api.hooks.transformers.call import Call, Plan, generator_of, refusal, within
from torch_api.hooks.transformers.masks import Mask
from torch_api.hooks.transformers.tokens import Tokens
from torch_api.hooks.transformers.watch import Watch, distinct_prime
from torch_api.hooks.trials import BY_INDEX, MIXES, distances, without_traces
from torch_api.hooks.wrappers import tensors_among

LOCK = threading.RLock()  # a probe changes the model's mode for a moment
LENGTH, _SPOILT = 41, 20  # a prime, so that the axis of tokens can be told by its size
_FIRST_ID = 4  # past the usual special tokens
_NO_ATTENTION = "it has no layer that uses transformers' attention interface"


class Trial(Tokens):
    """Keeps, in the row's order and with the tokens first, what goes into the embeddings and into attention."""

    rows, length, is_distinct = 1, LENGTH, True

    def __init__(self, device: torch.device, count: int = LENGTH, is_spoilt: bool = False) -> None:
        self.is_split, self.is_spoilt = count != LENGTH, is_spoilt
        order = [(7 * n + 5) % LENGTH for n in range(LENGTH)] if self.is_split else list(range(LENGTH))
        self.index = torch.tensor(order + [0] * (count - LENGTH), device=device)
        self.inverse, self.is_real = self.index[:LENGTH].argsort(), torch.arange(count, device=device) < LENGTH
        self.seen: dict[Any, Tensor] = {}
        self.masks: list[Any] = []
        self.axes: dict[int, dict[str, int | None]] = {}
        self.objections: dict[Any, str] = {}
        self.has_nan = self.has_drawn = False
        self.error: Exception | None = None

    def shard(self, x: Tensor, axis: int) -> Tensor:
        x = super().shard(x, axis)
        is_spoilt = self.is_spoilt and x.is_floating_point()
        return x.index_fill(axis, self.inverse[_SPOILT].to(x.device), torch.nan) if is_spoilt else x

    def gather(self, x: Tensor, axis: int) -> Tensor:
        x = x.index_select(axis, self.inverse.to(x.device))
        if self.is_spoilt and x.is_floating_point():
            x.select(axis, _SPOILT).zero_()
        self.has_nan |= bool(x.isnan().any())
        return x

    def note(self, name: Any, x: Tensor, axis: int) -> None:
        whole = self.gather(x, axis) if x.shape[axis] == self.count else x
        self.seen[name] = whole.movedim(axis, 0).reshape(LENGTH, -1).clone()

    def note_layer(self, layer: int, given: dict[str, Any]) -> None:
        for name, x in tensors_among(given).items():
            if x.shape.count(self.count) > 1:
                raise NotImplementedError(
                    f"its layers have {name} for each pair of tokens, so they do their own attention"
                )
            self.axes.setdefault(layer, {})[name] = x.shape.index(self.count) if self.count in x.shape else None

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **_: Any) -> Tensor:
        if q.shape[1] != k.shape[1]:
            raise NotImplementedError("the model attends to keys that are not its tokens")
        self.cross(mask.call, (q, k, v), [mask.causal, mask.window], (mask.real, mask.documents))
        return v.repeat_interleave(q.shape[2] // v.shape[2], 2)

    def mix(self, call: Any, function: Any, arrays: Any, documents: Tensor | None, options: dict[str, Any]) -> Any:
        is_recurrence = arrays[0].ndim == 4
        if arrays[0].shape[1] not in (self.count, LENGTH):
            raise NotImplementedError(MIXES)
        self.cross(call, arrays if is_recurrence else arrays[:1], [function.__name__], [documents])
        return arrays[2 if is_recurrence else 0].clone()

    def cross(self, call: Call, arrays: Any, kind: list[Any], ids: Any) -> None:
        for owner in filter(None, [getattr(x, "xkern_role", None) for x in call.watch.owners]):
            owner.attends = True
        for place, x in enumerate(arrays):
            self.note((len(self.masks), place), x, 1)
        self.masks.append([*kind, *(x is None or x.tolist() for x in ids)])

    def agrees_with(self, plain: "Trial") -> bool:
        """Floats by the median token, since a last bit may send a few tokens to other experts."""
        if self.error or self.objections or self.masks != plain.masks:
            return False
        tolerance = 0.03 if any(x.element_size() < 4 for x in plain.seen.values()) else 1e-3
        for name, theirs in plain.seen.items():
            if (ours := self.seen.get(name)) is None or ours.shape != theirs.shape:
                return False
            if distances(ours, theirs).nanmedian() > tolerance if ours.is_floating_point() else not ours.equal(theirs):
                return False
        return True


def row_for(model: Any, device: torch.device) -> Tensor:
    ids = torch.arange(LENGTH, device=device)[None] + _FIRST_ID
    return ids % getattr(model.config.get_text_config(), "vocab_size", LENGTH)


def result_of(decoder: Any, device: torch.device) -> Tensor:
    """The decoder's, for its shape and type. It goes through the module's hooks, in which FSDP brings the weights."""
    call = Call(decoder, is_probe=True)
    call.watch = Watch(2**20 + 1, lambda *_: None)  # no axis has that size
    return within(call, decoder.module, input_ids=row_for(decoder.module, device), use_cache=False, return_dict=True)[0]


def make_plan(
    decoder: Any, flags: Mapping[str, Any], is_embedded: bool, may_be_flat: bool, device: torch.device
) -> Plan:
    """Raises `NotImplementedError` with the reason if there is none."""
    probe = _Probe(decoder, flags, device)
    plan = probe.check_layers()
    if may_be_flat and (flat := probe.flat_plan(plan, is_embedded)) is not None:
        return flat
    if may_be_flat:
        decoder.say("the decoder's code before or after its layers needs them")
    chain = plan._replace(gathered=plan.gathered[-1:])
    return chain if decoder.settings.split.size > 1 and probe.run(chain).agrees_with(probe.plain) else plan


class _Probe:
    def __init__(self, decoder: Any, flags: Mapping[str, Any], device: torch.device) -> None:
        self.decoder, self.device, self.count = decoder, device, distinct_prime(0, decoder.sizes)
        self.given = {"input_ids": row_for(decoder.module, device), "use_cache": False, "return_dict": True, **flags}
        self.plain = self.run(None)

    def run(self, plan: Plan | None, is_spoilt: bool = False, **changes: Any) -> Trial:
        """Without a plan the row stays whole. A spoilt row leaves the model in its mode; any other has no dropout."""
        trial, call = Trial(self.device, LENGTH if plan is None else self.count, is_spoilt), Call(self.decoder, True)
        call.watch = Watch(self.count, trial.objections.setdefault)
        with without_traces(self.decoder.module, self.device, is_spoilt):
            state = generator_of(self.device).get_state()
            try:
                outputs = within(call, self.decoder.run, call, trial, plan or Plan({}), self.given | changes)
                for name, x in tensors_among(outputs).items():
                    if LENGTH in x.shape:
                        trial.note(name, x, x.shape.index(LENGTH))
                    else:
                        trial.seen[name] = x.reshape(1, -1)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                trial.error = error
            trial.has_drawn = not torch.equal(state, generator_of(self.device).get_state())
        return trial

    def check_layers(self) -> Plan:
        """Returns the plan that splits nothing but the layers."""
        self._raise_if(self.plain.error, not self.plain.masks and _NO_ATTENTION)
        plan = Plan(self.plain.axes, gathered=tuple(self.plain.axes))
        while True:
            # A NaN also gets through a gate that is still zero, whose gradient would be wrong all the same.
            spoilt = self.run(plan, is_spoilt=True)
            objections = {x: deed for x, deed in spoilt.objections.items() if x.xkern_role.in_layer}
            movable = [x for x in objections if not (x.xkern_role.attends or x in self.decoder.layers)]
            for module in movable:
                module.xkern_role.needs_all = True
                self.decoder.say(f"{type(module).__name__} {objections[module]}")
            if not movable:
                break
        deeds = (f"{type(module).__name__} {deed}" for module, deed in objections.items())
        self._raise_if(spoilt.has_nan and not self.plain.has_nan and MIXES, next(deeds, None), spoilt.error)
        shuffled = self.run(plan)
        shuffled.objections = {x: deed for x, deed in shuffled.objections.items() if x.xkern_role.in_layer}
        self._raise_if(not shuffled.agrees_with(self.plain) and BY_INDEX)
        return plan._replace(is_random=spoilt.has_drawn)

    def _raise_if(self, *faults: Any) -> None:
        for fault in filter(None, faults):
            is_clear = isinstance(fault, str | NotImplementedError)
            reason = str(fault) if is_clear else f"it fails on a row of text: {fault!r}"
            raise refusal(self.decoder.module, reason) from (None if isinstance(fault, str) else fault)

    def flat_plan(self, plan: Plan, is_embedded: bool) -> Plan | None:
        """Models make their default positions from the ids, the padding or the embeddings, so it tries each input."""
        index, stream = torch.arange(LENGTH, device=self.device)[None], {}
        if (embedding := embeddings.of_tokens(self.decoder.module)) is None:
            return None
        if is_embedded:
            with without_traces(self.decoder.module, self.device, False):
                rows = within(Call(self.decoder, True), embedding, self.given["input_ids"])
            stream = {"input_ids": None, "inputs_embeds": rows}
        batches: list[Any] = [stream]
        batches += [stream | {"attention_mask": (index > 9).long()}, stream | {"position_ids": index % 25}]
        plain = [self.run(None, **batch) if batch else self.plain for batch in batches]
        if any(x.error for x in plain):
            return None
        plan = plan._replace(gathered=(), is_flat=True)
        for embeds_first, counts_positions in ((False, True), (False, False), (True, True)):
            flat = plan._replace(embeds_first=embeds_first, counts_positions=counts_positions)
            if all(self.run(flat, **batch).agrees_with(x) for batch, x in zip(batches, plain, strict=True)):
                return flat
        return None
