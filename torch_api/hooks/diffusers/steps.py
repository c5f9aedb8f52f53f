"""Which denoising steps are block-sparse."""

from typing import Any

from torch import Tensor

from xkern import validate
from xkern.attention.spec import Sparse


class Steps:
    """A model is told no step's number, so this counts its timesteps. A pipeline's transformers share one."""

    def __init__(self, sparse: Sparse) -> None:
        self.options: Any = dict(sparse)
        self.dense = self.options.pop("dense_steps", 0)
        validate.integer("dense_steps", self.dense, 0)
        self.times: list[float] = []

    def sparse_at(self, timestep: Tensor | None) -> Sparse | None:
        if not self.dense:
            return self.options
        if timestep is None:
            raise NotImplementedError("dense_steps counts the timesteps, and this model has no argument of that name")
        now, times = float(timestep.max()), self.times
        if len(times) > 1 and (now - times[-1]) * (times[-1] - times[-2]) < 0:  # a turn starts the next picture
            times.clear()
        if times[-1:] != [now]:  # guidance calls the model twice in a step
            times.append(now)
        return self.options if len(times) > self.dense else None
