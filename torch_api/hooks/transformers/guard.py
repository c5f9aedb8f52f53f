"""Checks each call of a model whose attention is the ring.

transformers shows an attention function one layer's q, k and v, and a model without attention never calls it. So this
wraps the `forward` of every model class. For a model with another attention, it only looks at `position_ids`.
"""

import dataclasses
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.agreement import describe
from torch_api._runtime.communicator import agree, identify, tell_others
from torch_api.hooks.same_inputs import check_same, sample_weights
from torch_api.hooks.transformers import rotary, user_hooks
from torch_api.hooks.transformers.attention import note_eager_only, outside_graphs
from torch_api.hooks.transformers.batch import Origin, ShardPositions
from torch_api.hooks.transformers.probe import Probe
from torch_api.hooks.transformers.rings import RINGS, Ring, ring_of
from torch_api.hooks.transformers.trials import is_sharded, own_loss

_SCALARS = (bool, int, float, str)
_NOT_FOR_PROBES = ("logits_to_keep", "num_items_in_batch")

_inside: ContextVar[bool] = ContextVar("inside", default=False)  # a model's inner models need no check of their own


@dataclasses.dataclass
class _Findings:
    """What probes have shown of one model in one configuration."""

    pooled: list[str]
    hooks: set[int]
    last_position: int = -1
    passed: set[str] = dataclasses.field(default_factory=set)
    loss: Any = None  # the one that passed


_findings: "weakref.WeakKeyDictionary[Any, dict[Any, _Findings]]" = weakref.WeakKeyDictionary()


@functools.cache
def install(base: Any) -> None:
    """Guards the subclasses of `base`, also those that are defined later."""
    # The compiler keeps out of the checks, but not out of the model that they surround.
    call_checked = functools.partial(outside_graphs(_call_checked, recursive=False), outside_graphs(_check))
    announce = base.__init_subclass__.__func__

    def guard(model_class: Any) -> None:
        if "__init__" in vars(model_class):
            model_class.__init__ = _guarded_init(model_class.__init__)
        if model_class.forward is not torch.nn.Module.forward and not hasattr(model_class.forward, "guarded"):
            model_class.forward = _guarded_forward(model_class.forward, call_checked)

    def subclasses(parent: Any) -> list[type]:
        return [x for child in parent.__subclasses__() for x in (child, *subclasses(child))]

    def __init_subclass__(model_class: Any, **keywords: Any) -> None:
        announce(model_class, **keywords)
        guard(model_class)

    for model_class in dict.fromkeys(subclasses(base)):
        guard(model_class)
    base.__init_subclass__ = classmethod(__init_subclass__)


def _guarded_init(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            init(self, *args, **kwargs)
        except KeyError as error:
            if any(error.args == (name,) for name in RINGS):
                raise NotImplementedError(f"{type(self).__name__} takes only attention classes of its own") from error
            raise

    return guarded


def _guarded_forward(forward: Callable[..., Any], call_checked: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (ring := ring_of(self)) is not None:
            return call_checked(self, forward, ring, args, kwargs)
        if isinstance(kwargs.get("position_ids"), ShardPositions):
            _check_stock_model(self, kwargs["position_ids"].origin)
        return forward(self, *args, **kwargs)

    guarded.guarded = True  # type: ignore[attr-defined]
    return guarded


def _call_checked(check: Any, model: Any, forward: Any, ring: Ring, args: Any, kwargs: Any) -> Any:
    if _inside.get():
        return forward(model, *args, **kwargs)
    token = _inside.set(True)
    try:
        args, kwargs, pooled = check(model, forward, ring, args, kwargs)
        return _without(pooled, forward(model, *args, **kwargs))
    except (TypeError, ValueError, NotImplementedError) as error:
        tell_others(ring.group, error)
        raise
    finally:
        _inside.reset(token)


def _check_stock_model(model: Any, origin: Origin) -> None:
    name = str(model.config._attn_implementation)
    if (
        origin.is_part
        and name.startswith(("eager", "sdpa", "flash_", "flex_"))
        and not any(map(ring_of, model.modules()))
    ):
        raise ValueError(
            f"the model got a shard, but its attn_implementation is {name!r}; it must be one of {[*RINGS]}"
        )


def _check(model: Any, forward: Any, ring: Ring, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments to go on with, and the outputs to withhold."""
    note_eager_only(model)
    names = list(inspect.signature(forward).parameters)[1 : 1 + len(args)]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    positions = given.get("position_ids")
    origin = positions.origin if isinstance(positions, ShardPositions) else None
    if origin is not None and positions is not None:
        if origin.place != ring.place():
            raise ValueError(
                f"shard_batch made {origin.place}, but register_transformers expects {ring.place()}; "
                "give both the same group and layout"
            )
        # On one rank, the model's own positions serve, which may follow its images or its padding.
        whole = not origin.is_part and positions.shape[-1] == origin.length and given.get("past_key_values") is None
        given["position_ids"] = None if whole and origin.counted else positions.as_subclass(Tensor)
        args = tuple(given["position_ids"] if x is positions else x for x in args)
        kwargs = {name: given[name] for name in kwargs}
    if ring.size == 1:
        return args, kwargs, []
    samples = {"the batch, of which each must get the same whole one": origin.checksum if origin else "no shard_batch"}
    agree(identify(ring.group)[0], describe(type(model).__name__, {}), lambda: samples, always=True)
    check_same(sample_weights([model]), ring.group)
    return args, kwargs, _check_model(model, forward, ring, given, origin)


def _check_model(model: Any, forward: Any, ring: Ring, given: Mapping[str, Any], origin: Origin | None) -> list[str]:
    tokens = next((x for name in ("input_ids", "inputs_embeds") if (x := given.get(name)) is not None), None)
    if tokens is None:
        raise NotImplementedError("the model got neither input_ids nor inputs_embeds; xkern splits text only")
    positions, has_labels = given.get("position_ids"), given.get("labels") is not None
    for name, x in given.items() if origin else ():
        if isinstance(x, Tensor) and x.ndim > 1 and x.shape[:2] != tokens.shape[:2]:
            raise NotImplementedError(f"{name} is not split like the tokens, and shard_batch's positions ignore it")
    if has_labels and positions is not None and given.get("shift_labels") is None:
        raise ValueError("labels come without shift_labels, so the model would shift them within the shard")

    last = tokens.shape[1] - 1 if positions is None else int(rotary.last_position(positions, ring))
    flags = {name: x for name, x in given.items() if isinstance(x, _SCALARS) and name not in _NOT_FOR_PROBES}
    probe = Probe(model, forward, flags, tokens, last)
    settings = [x for config in (model.config, model.config.get_text_config()) for x in vars(config).values()]
    modules = [*model.modules()]
    classes, hooks = tuple(map(type, modules)), {*user_hooks.of(modules[1:])}
    key = (model.training, classes, *flags.items(), *(x for x in settings if isinstance(x, _SCALARS)))
    known = _findings.setdefault(model, {})
    if key in known and not hooks <= known[key].hooks:
        if is_sharded(model):  # if only some ranks probed, their collectives would be out of step
            warnings.warn("a new hook sees this rank's tokens, and xkern cannot try it under FSDP", stacklevel=1)
            known[key].hooks |= hooks
        else:
            del known[key]
    if key not in known:
        rotary.follow_whole_sequence(model)
        known[key] = _Findings(probe.check_tokens(), hooks)
    findings = known[key]
    if last > findings.last_position:
        probe.check_last_position()
        findings.last_position = last
    if origin and origin.counted and (name := f"positions, gaps={origin.gaps}") not in findings.passed:
        probe.check_default_positions(origin.gaps)
        findings.passed.add(name)
    if has_labels and ("loss" not in findings.passed or findings.loss is not own_loss(model)):
        probe.check_loss()
        findings.loss = own_loss(model)
        findings.passed.add("loss")
    return findings.pooled


def _without(pooled: list[str], outputs: Any) -> Any:
    """Such outputs would describe one shard."""
    if pooled and not dataclasses.is_dataclass(outputs):
        raise NotImplementedError(f"the model's {pooled[0]} would describe one shard; pass return_dict=True")
    return dataclasses.replace(outputs, **dict.fromkeys(pooled)) if pooled else outputs
