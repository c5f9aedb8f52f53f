"""Keeps the ranks in step while a model generates."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList, StopStringCriteria

from torch_api._runtime.communicator import identify
from torch_api.hooks.same_inputs import settle
from torch_api.hooks.shards import Split, stack, total
from torch_api.hooks.transformers.call import generator_of
from torch_api.hooks.transformers.decoder import Decoder, one_thread
from torch_api.hooks.wrappers import wrap

_BY_THE_TOKENS = (EosTokenCriteria, MaxLengthCriteria, StopStringCriteria)  # which are the same on all ranks


def keep_in_step(model: Any, decoder: Decoder) -> None:
    wrap(model, "generate", functools.partial(_generate, decoder))
    wrap(model, "_get_stopping_criteria", functools.partial(_stopping_criteria, decoder))


def _generate(decoder: Decoder, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """All ranks sample from the random state of the group's first. The others get their own back."""
    split, device = decoder.settings.split, decoder.module.device
    if split.size == 1:
        return stock(*args, **kwargs)
    own = (generator := generator_of(device)).get_state()
    with one_thread(split):
        generator.set_state(stack(own.to(device), split.group)[0].cpu().clone())
        before, decoder.is_generating = decoder.is_generating, True
        try:
            result = stock(*args, **kwargs)
            settle(identify(split.group)[0])
            return result
        finally:
            decoder.is_generating = before
            if split.rank:
                generator.set_state(own)


def _stopping_criteria(decoder: Decoder, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    criteria, split = stock(*args, **kwargs), decoder.settings.split
    others = StoppingCriteriaList(x for x in criteria if type(x) not in _BY_THE_TOKENS)
    if split.size == 1 or not total(torch.tensor(len(others), device=decoder.module.device), split.group):
        return criteria
    return StoppingCriteriaList([*(x for x in criteria if x not in others), _OnAnyRank(others, split)])


class _OnAnyRank:
    """A row stops as soon as one rank's criteria say so, as a clock's or a caller's may."""

    def __init__(self, criteria: Any, split: Split) -> None:
        self.criteria, self.split = criteria, split
        for criterion in criteria:
            if hasattr(criterion, "eos_token_id"):  # by which `generate` knows to pad the finished rows
                self.eos_token_id = criterion.eos_token_id

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return total(self.criteria(*args, **kwargs).int(), self.split.group) > 0
