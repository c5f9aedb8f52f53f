"""Follows a plan, which says where a model's tensors are split and where they are joined again."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models._modeling_parallel import ContextParallelOutput
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torch_api._runtime import compat
from torch_api.hooks.diffusers import caches, kernels, probe, refusals
from torch_api.hooks.diffusers.rules import ADDITIONS, Rules, apply, arguments_of, check_form, modules_at, rules_for
from torch_api.hooks.diffusers.steps import Steps
from torch_api.hooks.diffusers.streams import Streams
from torch_api.hooks.diffusers.table import plan_for
from torch_api.hooks.same_inputs import check_same, sample_weights
from torch_api.hooks.shards import Split
from torch_api.hooks.wrappers import as_given, by_name, parameter_names


def enable(models: list[Any], split: Split, plan: Any, steps: Steps | None) -> None:
    plans = [plan_for(model, plan) for model in models]
    for model in models:
        refusals.check_arguments(model.config)
        if plan is not None:
            check_form(model, plan)
    _take_over_native_attention()
    for model, (entries, is_trusted) in zip(models, plans, strict=True):
        new = _Plan(model, split, entries, is_trusted, steps)
        if hasattr(model, "xkern_plan"):
            model.xkern_plan.remove()
        model.xkern_plan = new


class _Plan:
    def __init__(self, model: Any, split: Split, entries: Any, is_trusted: bool, steps: Steps | None) -> None:
        self.model, self.streams, self.is_trusted, self.steps = model, Streams(split), is_trusted, steps
        self.splits_text = "encoder_hidden_states" in str(entries)
        self.passed: set[str] = set()  # the kinds of call that the probe has tried
        self.first_rules = rules_for("", entries.get("", {}))
        self.entries = {path: {} for path in ADDITIONS} | entries
        self.hooked: dict[str, tuple[list[Any], list[RemovableHandle]]] = {}  # by path: the modules, and their hooks
        self._connect()
        start = functools.partial(self._start, parameter_names(model))
        self.handles = [
            model.register_forward_pre_hook(start, with_kwargs=True),
            model.register_forward_hook(self.streams.finish, always_call=True),
        ]
        self._follow_modules()

    def remove(self) -> None:
        for handle in self.handles + [x for _, handles in self.hooked.values() for x in handles]:
            handle.remove()

    @torch.compiler.assume_constant_result
    def _follow_modules(self) -> None:
        """At each call, since an adapter puts a module of its own in a layer's place, and takes it away again."""
        for path, entry in self.entries.items():
            modules, (before, handles) = list(modules_at(self.model, path)), self.hooked.get(path, ([], []))
            if modules != before:
                for handle in handles:
                    handle.remove()
                self.hooked[path] = modules, [x for module in modules for x in self._hook(module, path, entry)]

    def _hook(self, module: Any, path: str, entry: Any) -> list[RemovableHandle]:
        if not isinstance(entry, dict):
            return [module.register_forward_hook(functools.partial(self._gather, entry))]
        rules = rules_for(path, entry)
        split_arguments = functools.partial(self._split_arguments, rules, arguments_of(module))
        return [
            module.register_forward_pre_hook(split_arguments, with_kwargs=True),
            module.register_forward_hook(functools.partial(self._split_results, path, rules)),
        ]

    @torch.compiler.assume_constant_result
    def _connect(self) -> str:
        """At each call, since fusing weights or loading an adapter brings new processors, and a cache may come late.

        It returns the names of the modules' and the processors' types.
        """
        kinds, attending = set(), []
        for module in self.model.modules():
            if self.streams.split.size > 1:
                caches.connect(module, self.streams)
            processor = refusals.processor_of(module)
            kinds |= {type(module), type(processor)}
            if processor is not None and (self.splits_text or not getattr(module, "is_cross_attention", False)):
                if self.is_trusted:
                    refusals.check_processor(processor)
                elif hasattr(processor, "_attention_backend"):
                    refusals.check_backend(processor)
                attending.append((module, processor))
        for module, processor in attending:
            if hasattr(processor, "_parallel_config"):
                processor._parallel_config = self.streams
            else:
                kernels.redirect(module, self._sdpa)
        return str(sorted(x.__name__ for x in kinds))

    def _start(self, names: tuple[str, ...], _model: Any, args: Any, kwargs: Any) -> None:
        given = by_name(names, args, kwargs)
        if self.streams.split.size > 1:
            check_same(given | sample_weights(self.model), self.streams.split.group)
        refusals.check_arguments(given)
        self._follow_modules()
        kinds = self._connect()
        if self.streams.split.size > 1 and not self.is_trusted:
            tensors: list[Tensor] = []
            self._probe(kinds, _without_tensors(given, tensors), *tensors)
        self.streams.start(None if self.steps is None else self.steps.sparse_at(given.get("timestep")))

    @torch.compiler.assume_constant_result
    def _probe(self, kinds: str, form: dict[str, Any], *tensors: Tensor) -> None:
        """Once for each kind of call. The tensors come apart, since the compiler hands over no container of them."""
        given = [(name, x if isinstance(x, bool | str) else type(x).__name__) for name, x in form.items()]
        if (kind := str([kinds, given, [x.ndim for x in tensors]])) in self.passed:
            return
        real = self.streams

        def run(trial: Streams) -> Any:
            self.streams = trial
            self._connect()
            arguments = compat.tree_map(lambda x: tensors[x.start] if isinstance(x, slice) else x, form)
            return self.model.forward(**self._split_arguments(self.first_rules, (), None, (), arguments)[1])

        try:
            probe.check(self.model, real.split, tensors[0].device, run)
        finally:
            self.streams = real
            self._connect()
        self.passed.add(kind)

    def _sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        """For the processors that call PyTorch's attention themselves."""
        if is_causal or query.ndim != 4:
            raise NotImplementedError("the model's attention is causal, or has no axis of heads")

        def local() -> Tensor:
            options: Any = {"scale": scale, "enable_gqa": enable_gqa}
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, **options
            ).transpose(1, 2)

        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        return self.streams.attend(local, q, k, v, attn_mask, dropout_p, scale).transpose(1, 2)

    def _split_arguments(self, rules: Rules, names: tuple[str, ...], _module: Any, args: Any, kwargs: Any) -> Any:
        given = by_name(names, args, kwargs)
        return as_given({name: self._apply(rules.get(name), name, x) for name, x in given.items()}, len(args))

    def _split_results(self, path: str, rules: Rules, _module: Any, _args: Any, results: Any) -> Any:
        if not any(isinstance(place, int) for place in rules):
            return None
        if not isinstance(results, Tensor):
            return tuple(self._apply(rules.get(place), "", x) for place, x in enumerate(results))
        is_stream = results.ndim == 3 and not any(isinstance(x, ContextParallelOutput) for x in rules.values())
        return self._apply(rules[0], f"{path}'s hidden_states" if is_stream else "", results)

    def _apply(self, rule: Any, name: str, x: Any) -> Any:
        return apply(self.streams, self.model.config, rule, name, x)

    def _gather(self, entry: Any, _module: Any, _args: Any, results: Any) -> Any:
        if isinstance(results, Tensor):
            return self.streams.gather(results, entry.gather_dim)
        return tuple(
            x if e is None else self.streams.gather(x, e.gather_dim) for x, e in zip(results, entry, strict=True)
        )


def _without_tensors(x: Any, tensors: list[Tensor]) -> Any:
    """A slice, which no model takes, stands for each, and starts at its place among the `tensors`."""
    if isinstance(x, Tensor):
        tensors.append(x)
        return slice(len(tensors) - 1, None)
    if type(x) is dict:
        return {name: _without_tensors(item, tensors) for name, item in x.items()}
    return type(x)([_without_tensors(item, tensors) for item in x]) if type(x) in (list, tuple) else x


@functools.cache
def _take_over_native_attention() -> None:
    """Only for the calls that carry one of our plans."""
    backends = _AttentionBackendRegistry._backends
    backends[AttentionBackendName.NATIVE] = functools.partial(_attention, backends[AttentionBackendName.NATIVE])


def _attention(native: Callable[..., Tensor], _parallel_config: Any = None, **given: Any) -> Tensor:
    if not isinstance(_parallel_config, Streams):
        return native(_parallel_config=_parallel_config, **given)
    if given["is_causal"] or given.get("return_lse"):
        raise NotImplementedError("the model asks for causal attention or the LSE; its shards have no order")
    q, k, v, mask, dropout, scale = (given[x] for x in ("query", "key", "value", "attn_mask", "dropout_p", "scale"))
    if mask is not None and mask.shape == k.shape[:2]:  # as diffusers reads it
        mask = mask[:, None, None]
    return _parallel_config.attend(functools.partial(native, **given), q, k, v, mask, dropout, scale)
