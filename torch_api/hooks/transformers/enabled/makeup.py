"""Notices when the code of a model's layers has changed since a probe tried them."""

from collections.abc import Sequence

import torch

from torch_api._runtime import compat
from torch_api.hooks.transformers.trials import is_sharded


class Makeup:
    def __init__(self, layers: Sequence[torch.nn.Module]) -> None:
        modules = [x for layer in layers for x in layer.modules()]
        self.classes = [*map(type, modules)]
        self.additions = {code for x in modules for code in (*compat.forward_hooks(x), x.forward)}

    def outdates(self, probed: "Makeup", model: torch.nn.Module) -> bool:
        if self.classes != probed.classes:
            return True
        is_new = not self.additions <= probed.additions
        if is_new and is_sharded(model):  # if only some ranks probed, their collectives would be out of step
            raise NotImplementedError("the sharded layers have a new hook or forward; call enable again, on every rank")
        return is_new
