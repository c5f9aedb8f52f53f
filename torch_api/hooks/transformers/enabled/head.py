"""Computes only this rank's logits when a language model is given labels, since they are its largest array."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_api.hooks.same_inputs import check_same
from torch_api.hooks.shards import Split, stack
from torch_api.hooks.transformers import trials
from torch_api.hooks.transformers.batch import IGNORED_LABEL
from torch_api.hooks.transformers.enabled import probe
from torch_api.hooks.transformers.enabled.decoder import Decoder
from torch_api.hooks.wrappers import as_given, by_name, parameter_names, wrap

_COMPARED = ("input_ids", "inputs_embeds", "labels", "shift_labels")  # the tokens too, so that there is always one


class Head:
    split: Split
    whole_logits = False  # while something needs them, such as Trainer's metrics

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self.model, self.decoder, self.forward = model, decoder, model.forward
        self.can_split: dict[tuple[str, ...], bool] = {}  # by the arguments that are True, which may choose the loss
        self.tried_loss: Any = None
        wrap(model, "forward", functools.partial(self._call, parameter_names(model)))

    @torch.compiler.assume_constant_result
    def _try_splitting(self, switches: tuple[str, ...], device: torch.device) -> None:
        """The compiler runs this as it traces. PyTorch 2.11 can hand it an object only as `self`."""
        if (loss := trials.own_loss(self.model)) is not self.tried_loss:
            self.can_split.clear()
            self.tried_loss = loss
        if switches not in self.can_split:
            self.can_split[switches] = self.model.get_output_embeddings() is not None and _splits(
                self, switches, device
            )

    def _call(self, names: tuple[str, ...], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given, split = by_name(names, args, kwargs), self.split
        labels, chosen = given.get("labels"), given.get("logits_to_keep")
        check_same({name: given.get(name) for name in _COMPARED}, split.group)
        if labels is None or split.size == 1 or self.whole_logits or isinstance(chosen, Tensor) or chosen:
            return forward(*args, **kwargs)
        tokens = next((x for name in _COMPARED[:2] if (x := given.get(name)) is not None), None)
        targets = [x for name in _COMPARED[2:] if (x := given.get(name)) is not None]
        if tokens is None or any(x.shape != tokens.shape[:2] for x in targets):
            return forward(*args, **kwargs)  # they are not one for each token, and the model knows what that means
        switches = tuple(name for name, x in given.items() if x is True)
        self._try_splitting(switches, labels.device)
        if not self.can_split[switches]:
            return forward(*args, **kwargs)
        index = split.indices(labels.shape[1], labels.device, pad_value=-1)
        args, kwargs = as_given(given | _share(given, index, split.size), len(args))
        outputs = forward(*args, **kwargs)
        loss = stack(outputs[0], split.group).mean(0)
        if isinstance(outputs, tuple):
            return loss, *outputs[1:]
        outputs["loss"] = loss
        return outputs


def _share(given: dict[str, Any], index: Tensor, ranks: int) -> dict[str, Any]:
    """The arguments for the loss of the tokens `index`. The mean of the ranks' losses is the whole one."""
    ignored, targets = given.get("ignore_index", IGNORED_LABEL), given.get("shift_labels")
    if targets is None:
        targets = torch.nn.functional.pad(given["labels"], (-1, 1), value=ignored)
    count = given.get("num_items_in_batch")
    return {
        "logits_to_keep": index,
        "shift_labels": torch.where(index >= 0, targets[:, index], ignored),
        "num_items_in_batch": ((targets != ignored).sum() if count is None else count) / ranks,
    }


def _splits(head: Head, switches: tuple[str, ...], device: torch.device) -> bool:
    """Whether the losses of two parts of a made-up row give that of the whole."""
    ids, parts = probe.row_for(head.model, device), torch.arange(probe.LENGTH, device=device).tensor_split([13])
    given = dict.fromkeys(switches, True) | {
        "input_ids": ids,
        "labels": ids.flip(1),
        "use_cache": False,
        "return_dict": True,
    }

    def run(**share: Any) -> Any:
        head.decoder.call = probe.Survey(device)
        try:
            with trials.without_traces(head.model, device, training=False):
                return head.forward(**given, **share)
        except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
            return None
        finally:
            head.decoder.call = None

    if getattr(whole := run(), "logits", None) is None:
        return False  # the real call says why, or makes no logits, as with TRL's fused loss
    first, second = (run(**_share(given, index, 2)) for index in parts)
    has_parts = first and second and [first.logits.shape[1], second.logits.shape[1]] == [len(x) for x in parts]
    if has_parts and torch.allclose((first.loss + second.loss) / 2, whole.loss, rtol=1e-3):
        return True
    reason = "does not follow logits_to_keep, shift_labels and num_items_in_batch"
    warnings.warn(f"the loss of {type(head.model).__name__} {reason}, so each rank holds all logits", stacklevel=1)
    return False
