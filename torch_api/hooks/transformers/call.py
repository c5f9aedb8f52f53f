"""The state of one call of an enabled model. It belongs to the call, so threads and recomputation find their own."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torch_api.hooks.shards import Split
from xkern.attention.spec import Sparse

Axes = Mapping[str, int | None]  # a tensor's name, such as "position_embeddings[0]" -> its axis of tokens
RESULT = "the result"
KEYWORD = "xkern_mixing"  # under which a model hands its mixers a `Mixing`


class Settings(NamedTuple):
    split: Split
    keep_logits: bool
    keep_attention: bool
    mlp_tile: int | None
    sparse: Sparse | None


class Plan(NamedTuple):
    """Where the stream is a shard, as the probe has found."""

    axes: Mapping[int, Axes]  # of each layer's arguments and results
    gathered: tuple[int, ...] = ()  # the layers after which the stream is whole again
    is_flat: bool = False  # whether the embeddings give a shard already
    embeds_first: bool = False  # whether the decoder gets embeddings in place of ids, whose shape it would go by
    counts_positions: bool = False  # whether it gets position_ids, where it would count its embeddings
    is_random: bool = False


class Call:
    def __init__(self, decoder: Any, is_probe: bool = False) -> None:
        self.decoder, self.settings, self.is_probe = decoder, decoder.settings, is_probe
        # The decoder sets these as it starts.
        self.tokens: Any = None
        self.plan = Plan({})
        self.watch: Any = None  # while user code runs for the first time
        self.seed: int | None = None
        self.records_gradients = False
        self.inputs_agree: torch.Tensor | None = None  # on all ranks, if the host has not waited to see
        # The head sets these.
        self.wanted: int | None = 0  # how many last tokens of the result it needs. 0 is all, and None the shard
        self.to_backbone: dict[str, Any] = {}
        self.shards: Any = None  # the backbone's result, if the head asked for the shard
        self.early: Any = None  # the tokens for an embedding that runs before the decoder
        self.embedded = False  # whether one has just run
        # Attention's outputs and LSEs, from the forward pass until it is recomputed.
        self.kept: dict[Any, list[Any]] = {}
        self.visited: list[int] = []
        self.is_over = False
        self.is_plain = False  # whether its layers get all tokens, and nothing watches or keeps what they do

    @property
    def is_split(self) -> bool:
        return self.tokens is not None and self.tokens.is_split


_thread = threading.local()


def current() -> Any:
    return getattr(_thread, "call", None)


def within(call: Call | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (before := current()) is call:  # a compiled checkpoint may change nothing outside it
        return function(*args, **kwargs)
    _thread.call = call
    try:
        return function(*args, **kwargs)
    finally:
        _thread.call = before


def refusal(model: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(f"xkern cannot split the sequence of {type(model).__name__}: {reason}")


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


_eagerly = torch.compiler.disable(
    reason="dropout in a split model needs fullgraph=False, or the ranks would draw alike"
)


@_eagerly
def next_seed(device: torch.device) -> int:
    """It follows from the random state, which it leaves as it is."""
    return zlib.crc32(generator_of(device).get_state().numpy().tobytes())


@contextlib.contextmanager
def seeded(device: torch.device, seed: int | None, stream: str) -> Iterator[None]:
    """Draws from a stream of that name. Afterwards the ranks' random states agree, if they did before."""
    if seed is None:
        yield
        return
    states = _reseed(device, zlib.crc32(stream.encode(), seed))
    try:
        yield
    finally:
        _restore(device, *states)


@_eagerly
def _reseed(device: torch.device, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = generator_of(device)
    return generator.get_state(), generator.manual_seed(seed).get_state()


@_eagerly
def _restore(device: torch.device, before: torch.Tensor, fresh: torch.Tensor) -> None:
    generator = generator_of(device)
    has_drawn = not torch.equal(generator.get_state(), fresh)
    generator.set_state(before)
    if has_drawn:
        torch.rand(1, device=device)  # so that the next call has another seed
