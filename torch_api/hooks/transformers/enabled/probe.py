"""Finds out by experiment whether a model's layers give the stock result when they see only some of the tokens.

They do if, apart from attention, they treat each token alone. So the model runs on a short made-up row, with attention
replaced by a step that mixes nothing, and its layers get that row as it is, shuffled, with one token spoilt, and as
copies of one token.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_api.hooks.transformers import trials, user_hooks
from torch_api.hooks.transformers.enabled.layers import RESULT, Call, Plan, map_tensors
from torch_api.hooks.transformers.enabled.masks import Mask
from torch_api.hooks.transformers.enabled.tokens import Tokens
from torch_api.hooks.wrappers import as_given

LENGTH, _SHUFFLED, _SPOILT = 41, 43, 20  # prime lengths, so that the token axis can be told by its size
_OTHERS = [n for n in range(LENGTH) if n != _SPOILT]


class Trial(Tokens):
    """Keeps, in the row's order and with the tokens first, all that the layers hand to attention and hand back."""

    length = LENGTH

    def __init__(
        self, device: torch.device, shuffled: bool = False, spoilt: bool = False, copied: int | None = None
    ) -> None:
        order = [(7 * n + 5) % LENGTH for n in range(_SHUFFLED)] if shuffled else list(range(LENGTH))
        self.index, self.inverse = (torch.tensor(x, device=device) for x in (order, [*map(order.index, range(LENGTH))]))
        if copied is not None:
            self.index.fill_(copied)
        self.spoilt, self.attended = spoilt, False
        self.seen: list[Tensor] = []

    def shard(self, x: Tensor, axis: int) -> Tensor:
        x = x.index_select(axis, self.index)
        if self.spoilt and x.is_floating_point():
            x.select(axis, _SPOILT).fill_(torch.nan)
        return x

    def gather(self, x: Tensor, axis: int) -> Tensor:
        x = x.index_select(axis, self.inverse)
        self.seen.append(x.movedim(axis, 0).clone())
        return x

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        if q.shape[1] != k.shape[1]:
            raise NotImplementedError("the model attends to keys that are not its tokens")
        self.attended = True
        for x in (q, k, v):
            self.gather(x, 1)
        return v.repeat_interleave(q.shape[2] // v.shape[2], 2)


class Survey(Call):
    """Leaves the row whole, and notes which axis of each tensor holds the tokens."""

    def __init__(self, device: torch.device) -> None:
        self.tokens, self.axes, self.is_chain = Trial(device), dict[int, dict[str, int | None]](), True
        self.is_split = False
        self.last_result: Any = None

    def run(self, layer: int, forward: Callable[..., Any], given: dict[str, Any], positional: int) -> Any:
        self.is_chain &= not self.axes or (next(iter(given.values())) is self.last_result and layer not in self.axes)
        axes = self.axes.setdefault(layer, {})
        for name, x in given.items():
            map_tensors(_note_axis, name, x, axes)
        self.claim_masks(given)
        args, kwargs = as_given(given, positional)
        result = map_tensors(_note_axis, RESULT, forward(*args, **kwargs), axes)
        self.last_result = result if isinstance(result, Tensor) else result[0]
        self.is_chain &= sum(name.startswith(RESULT) for name in axes) == 1
        return result


def _note_axis(name: str, x: Tensor, axes: dict[str, int | None]) -> Tensor:
    if x.shape.count(LENGTH) > 1:
        raise NotImplementedError(f"its layers have {name} for each pair of tokens, so they do their own attention")
    axes[name] = x.shape.index(LENGTH) if LENGTH in x.shape else None
    return x


def row_for(model: Any, device: torch.device) -> Tensor:
    ids = torch.arange(LENGTH, device=device)[None] + trials.FIRST_ID
    return ids % getattr(model.config.get_text_config(), "vocab_size", LENGTH)


def make_plan(decoder: Any, flags: Mapping[str, Any], device: torch.device) -> Plan:
    """Raises `NotImplementedError` with the reason if there is none."""
    try:
        plan = _make_plan(decoder, functools.partial(_run, decoder, flags, device), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, NotImplementedError) else f"it fails on a row of text: {error!r}"
        raise trials.refusal(decoder.module, reason) from error
    if decoder.split.size > 1 and user_hooks.of(_inside_layers(decoder)):
        advice = "a hook on the layer itself sees them all"
        warnings.warn(f"a hook inside a layer sees only this rank's tokens, out of order; {advice}", stacklevel=1)
    return plan


def _inside_layers(decoder: Any) -> list[torch.nn.Module]:
    return [x for layer in decoder.layers for x in layer.modules() if x is not layer]


def _make_plan(decoder: Any, run: Callable[..., Any], device: torch.device) -> Plan:
    def seen(plan: Plan, training: bool = False, **how: Any) -> tuple[list[Tensor], dict[str, Any]]:
        trial = Trial(device, **how)
        return trial.seen, run(Call(plan, lambda *_: trial), training)

    def spoils(ours: list[Tensor], plain: list[Tensor]) -> bool:
        has_nan = [any(x[_OTHERS].isnan().any() for x in side) for side in (ours, plain)]
        return has_nan[0] and not has_nan[1]

    def survives_shuffling(plan: Plan) -> bool:
        (plain, shapes), (shuffled, shuffled_shapes) = seen(plan), seen(plan, shuffled=True)
        for name in shapes:
            if shapes[name] != shuffled_shapes.get(name):
                raise NotImplementedError(f"its {name} would come from one rank's tokens alone")
        if trials.differ(shuffled, plain):
            return False
        return not trials.singles_out(decoder.module, lambda n: seen(plan, copied=n)[0])

    with user_hooks.refusing_picks(_inside_layers(decoder), LENGTH):
        run(survey := Survey(device))
    if not survey.tokens.attended:
        raise NotImplementedError(trials.NO_ATTENTION)
    plan = Plan(survey.axes, is_chain=False)
    plain, _ = seen(plan)
    # A NaN also gets through a gate that is still zero, whose gradient would be wrong all the same.
    if spoils(seen(plan, training=True, spoilt=True)[0], plain):
        raise NotImplementedError(trials.MIXES)
    with trials.NanForCounting(_SHUFFLED):
        if spoils(seen(plan, shuffled=True)[0], plain):
            raise NotImplementedError(trials.COUNTS)
    with _one_far_position(decoder):
        if trials.differ(*([x[_OTHERS] for x in side] for side in (seen(plan)[0], plain))):
            raise NotImplementedError("a token's result depends on the last position in the shard")
    if not survives_shuffling(plan):
        raise NotImplementedError("a token's result depends on its index in the shard")
    with contextlib.suppress(RuntimeError, IndexError):  # what the model does between its layers may need all tokens
        if survey.is_chain and survives_shuffling(chain := Plan(survey.axes, is_chain=True)):
            return chain
    return plan


def _run(decoder: Any, flags: Mapping[str, Any], device: torch.device, call: Call, training: bool = False) -> Any:
    """The shapes of the outputs. `training` leaves the model in its mode; otherwise it runs without dropout."""
    module, shapes = decoder.module, dict[str, Any]()
    with trials.without_traces(module, device, training):
        outputs = decoder.run(call, input_ids=row_for(module, device), use_cache=False, return_dict=True, **flags)
    for name, x in outputs.items():
        map_tensors(lambda name, x: shapes.setdefault(name, x.shape), name, x)
    return shapes


@contextlib.contextmanager
def _one_far_position(decoder: Any) -> Iterator[None]:
    far = getattr(decoder.module.config, "max_position_embeddings", LENGTH) - 1

    def move(_layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(positions := kwargs.get("position_ids"), Tensor):
            kwargs = kwargs | {"position_ids": positions.index_fill(-1, positions.new_tensor([_SPOILT]), far)}
        return args, kwargs

    with contextlib.ExitStack() as hooks:
        for layer in decoder.layers:
            hooks.enter_context(layer.register_forward_pre_hook(move, with_kwargs=True))
        yield
