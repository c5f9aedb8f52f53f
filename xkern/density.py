"""Collects the density of block masks, layer by layer."""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, ClassVar, NamedTuple

import numpy as np
from array_api_compat import array_namespace, is_torch_array

from xkern import docstrings, validate
from xkern.extras import require
from xkern.ops import density
from xkern.scalars import plain_scalars


class Observation(NamedTuple):
    """Counts that may still be on their way from a GPU."""

    layer_id: int
    shape: tuple[int, ...]
    total: int  # countable blocks of one head
    fetch: Callable[[], Any]  # the selected blocks [B, H]; may wait
    arrived: Callable[[], bool] = lambda: True


@dataclass
class _Layer:
    records: int = 0
    density_sum: float = 0.0
    by_head: dict[int, tuple[int, float]] = field(default_factory=dict)  # records and density sum


@dataclass
class _State:
    mode: str = "unknown"
    layers: dict[int, _Layer] = field(default_factory=dict)
    pending: deque[Observation] = field(default_factory=deque)
    selected: int = 0
    total: int = 0
    last_shape: tuple[int, ...] = (0, 0)
    warned: bool = False

    def absorb(self, observation: Observation) -> float:
        selected, total = np.asarray(observation.fetch(), np.int64), observation.total
        layer = self.layers.setdefault(observation.layer_id, _Layer())
        overall = int(selected.sum()) / (total * selected.size) if total * selected.size else 1.0
        layer.records += 1
        layer.density_sum += overall
        for head, counts in enumerate(selected.T if selected.size else ()):
            records, density_sum = layer.by_head.get(head, (0, 0.0))
            layer.by_head[head] = records + 1, density_sum + (counts.mean() / total if total else 1.0)
        self.selected += int(selected.sum())
        self.total += total * selected.size
        self.last_shape = observation.shape[2:]
        return overall

    def drain(self, wait: bool) -> None:
        while self.pending and (wait or self.pending[0].arrived()):
            self.absorb(self.pending.popleft())

    def per_layer(self) -> dict[int, float]:
        return {key: layer.density_sum / layer.records for key, layer in sorted(self.layers.items())}

    def overall(self) -> float:
        records = sum(layer.records for layer in self.layers.values())
        return sum(layer.density_sum for layer in self.layers.values()) / records if records else 0.0


_lock = threading.RLock()
# torch.compile 2.11 notices when a global changes, but not when a class attribute does.
_enabled = False
# A front-end whose records arrive by callback adds a function that waits for them.
barriers: list[Callable[[], Any]] = []


class DensityObserver:
    """Collects the density of block masks. Call it on the class. It is off by default, and safe across threads."""

    _state: ClassVar[_State] = _State()

    @classmethod
    def enable(cls) -> None:
        """Starts recording. A function that JAX traced before this never records."""
        global _enabled
        _enabled = True

    @classmethod
    def disable(cls) -> None:
        """Stops recording, and keeps the records."""
        global _enabled
        cls._settled()
        _enabled = False

    @classmethod
    def is_enabled(cls) -> bool:
        """Whether it is recording."""
        return _enabled

    @classmethod
    def set_mode(cls, name: str | None = None, *, mode: str | None = None) -> None:
        """Labels the summary, for example "gpu_only" or "offload". nano-vllm calls the argument `mode`."""
        if name is not None and mode is not None:
            raise TypeError("name and mode are both given; they are two names for one argument")
        label = mode if name is None else name
        if not isinstance(label, str):
            raise validate.wrong_type("name", label, "a string")
        with _lock:
            cls._state.mode = label

    @classmethod
    def complete_reset(cls) -> None:
        """Drops all records and the mode. The observer stays on if it is on."""
        cls._settled()
        with _lock:
            cls._state = _State()

    @classmethod
    @docstrings.density
    @plain_scalars
    def record(cls, layer_id: int, mask: Any, causal: bool = True, q_offset: int | None = None) -> float:
        """Records a PyTorch, JAX or NumPy mask and returns its density, so it waits for the GPU.

        The density is 1.0 if no block counts, and 0.0 while the observer is off.
        """
        if not _enabled:
            return 0.0
        validate.integer("layer_id", layer_id)
        if not hasattr(mask, "dtype"):
            raise validate.wrong_type("mask", mask, "an array")
        xp = array_namespace(mask)
        if not xp.isdtype(mask.dtype, ("bool", "integral")):
            raise TypeError(f"mask has dtype {str(mask.dtype).removeprefix('torch.')}; it must be bool or an integer")
        density.check_layout(mask, causal, 0 if q_offset is None else q_offset)
        _, _, q_blocks, k_blocks = mask.shape
        offset = density.reach(k_blocks, causal, q_offset or 0)
        selected = xp.sum(xp.tril(xp.astype(mask, xp.bool, copy=False), k=offset), axis=(2, 3))
        counts = np.asarray(selected.cpu() if is_torch_array(selected) else selected)
        total = density.countable(q_blocks, k_blocks, offset)
        with _lock:
            if causal and q_offset is None and q_blocks < k_blocks and not cls._state.warned:
                cls._state.warned = True
                advice = f"pass q_offset={k_blocks - q_blocks} if this is a prefill chunk"
                warnings.warn(f"counting {q_blocks} x {k_blocks} blocks from the top left; {advice}", stacklevel=2)
            cls._state.drain(wait=True)
            return cls._state.absorb(Observation(int(layer_id), tuple(mask.shape), total, lambda: counts))

    @classmethod
    def get_per_layer_density(cls) -> dict[int, float]:
        """The mean of each layer's records."""
        return dict(cls.get_summary()["per_layer_density"])

    @classmethod
    def get_overall_density(cls) -> float:
        """The mean of all records."""
        return float(cls.get_summary()["overall_density"])

    @classmethod
    def get_min_density(cls) -> tuple[int, float]:
        """The sparsest layer and its density, or `(-1, 0.0)` if there are no records."""
        return min(cls.get_per_layer_density().items(), key=lambda item: item[1], default=(-1, 0.0))

    @classmethod
    def get_summary(cls) -> dict[str, Any]:
        """All figures, in a dict.

        Its keys are `mode`, `overall_density`, `per_layer_density`, `num_layers`, `last_mask_shape`, `selected_blocks`
        and `total_blocks`.
        """
        state = cls._settled()
        with _lock:
            return {
                "mode": state.mode,
                "overall_density": state.overall(),
                "per_layer_density": state.per_layer(),
                "num_layers": len(state.layers),
                "last_mask_shape": {"q_blocks": state.last_shape[0], "k_blocks": state.last_shape[1]},
                "selected_blocks": state.selected,
                "total_blocks": state.total,
            }

    @classmethod
    def print_summary(cls) -> None:
        """Prints the mode, the overall and the lowest density, and the number of layers."""
        summary, (layer, lowest) = cls.get_summary(), cls.get_min_density()
        print(f"Mode: {summary['mode']}")
        print(f"Overall density: {summary['overall_density']:.4f}")
        print(f"Min density: {lowest:.4f} (layer {layer})")
        print(f"Num layers: {summary['num_layers']}")

    @classmethod
    def plot(cls, path: str | PathLike[str]) -> None:
        """Saves a heat map of mean density by layer and head to `path`. It needs the `plot` extra."""
        figure = require("matplotlib.figure", "plot").Figure(figsize=(6, 6), layout="constrained")
        state = cls._settled()
        with _lock:
            layers = {key: dict(layer.by_head) for key, layer in sorted(state.layers.items()) if layer.by_head}
        if not layers:
            raise ValueError("there are no records to plot; call DensityObserver.enable() before the model runs")
        grid = np.full((len(layers), max(map(len, layers.values()))), np.nan)
        for row, heads in zip(grid, layers.values(), strict=True):
            row[: len(heads)] = [total / records for records, total in heads.values()]
        axes = figure.subplots()
        figure.colorbar(axes.imshow(grid, vmin=0, vmax=1, aspect="auto"), label="density")
        axes.set(xlabel="head", ylabel="layer", title=f"Block density ({state.mode})")
        axes.set_yticks(range(len(layers)), labels=list(map(str, layers)), fontsize=7)
        axes.xaxis.get_major_locator().set_params(integer=True)
        figure.savefig(path)

    @classmethod
    def _settled(cls) -> _State:
        # Outside the lock, which the callbacks that are waited for need.
        for barrier in barriers:
            barrier()
        with _lock:
            cls._state.drain(wait=True)
            return cls._state


def submit(observation: Observation) -> None:
    """Records without waiting. Counts are folded in as they arrive, or when someone reads them."""
    with _lock:
        if _enabled:
            DensityObserver._state.pending.append(observation)
            DensityObserver._state.drain(wait=False)
