"""The arguments of every attention function, declared once.

The op schemas, the ranks' agreement, the sharding specs, what travels in the ring and the gradients all follow from
`Spec` and `Operands`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, get_type_hints

from xkern import validate
from xkern.framework import Array, Framework
from xkern.scalars import plain

BLOCK_SIZES = (64, 128)
LAYOUTS = ("contiguous", "zigzag", "striped")
STRATEGIES = ("auto", "ring", "ulysses", "all_gather", "hybrid")
LARGEST_HEAD = 512
ESTIMATE_METHODS = ("antidiagonal", "mean_pool")
ESTIMATE_DEFAULTS: dict[str, Any] = {"method": "antidiagonal", "threshold": 0.9, "stride": 8, "backend": None}

Sparse = Mapping[Any, Any]  # keywords of `estimate_block_mask`


class _Default(int):
    """Tells a default from the same number given by the caller."""


DEFAULT_BLOCK_SIZE: int = _Default(128)  # but NOSA's with `block_indices`
NOSA_BLOCK_SIZE = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The options that are not arrays."""

    causal: bool = False
    scale: float | None = None
    left: int = -1  # the window's two sides; -1 is unbounded
    right: int = -1
    softcap: float | None = None
    dropout: float = 0.0
    block_size: int = 128
    layout: str = "contiguous"
    seq_len: int | None = None
    joint_len: int = 0
    backend: str | None = None
    deterministic: bool = False
    strategy: str = "ring"
    ulysses_size: int | None = None
    wire: str | None = None
    positions: bool = False  # whether the ids are positions in a cache, of which `causal` and the window then speak
    top_left: bool = False  # whether the first query lines up with the first key, as in the frameworks' own attention
    constant_bias: bool = False  # whether `bias` needs no gradient, which would be as large as itself
    # The estimator's keywords, if the block mask is to be estimated.
    sparse_method: str | None = None
    sparse_threshold: float | None = None
    sparse_stride: int = 0
    sparse_causal: bool = False
    sparse_backend: str | None = None

    @property
    def reach(self) -> int:
        """How far to its right a query sees; -1 is unbounded."""
        return 0 if self.causal else self.right


class Role(NamedTuple):
    """What kind of operand an array is."""

    axes: tuple[str, ...]
    differentiable: bool = False
    padding: int = 0  # for the tokens that fill up a shard

    @property
    def travels(self) -> bool:
        """Whether it goes around the ring with the keys."""
        return "keys" in self.axes

    @property
    def is_sharded(self) -> bool:
        """Whether an axis runs over tokens."""
        return self.travels or "queries" in self.axes


class Operands(NamedTuple):
    """The arrays. A "heads" axis has one entry for each query head, or for each of some equal groups of them."""

    q: Annotated[Array, Role(("batch", "queries", "heads", "channels"), differentiable=True)]
    k: Annotated[Array, Role(("batch", "keys", "heads", "channels"), differentiable=True)]
    v: Annotated[Array, Role(("batch", "keys", "heads", "channels"), differentiable=True)]
    q_ids: Annotated[Array, Role(("batch", "queries"), padding=-1)] = None
    k_ids: Annotated[Array, Role(("batch", "keys"), padding=-1)] = None
    block_mask: Annotated[Array, Role(("batch", "heads", "query blocks", "key blocks"))] = None
    sinks: Annotated[Array, Role(("heads",), differentiable=True)] = None
    key_bias: Annotated[Array, Role(("batch", "keys", "heads"), differentiable=True)] = None
    scale_array: Annotated[Array, Role(())] = None  # in place of `Spec.scale`, where the host does not know it
    block_indices: Annotated[Array, Role(("batch", "heads", "queries", "choices"))] = None
    # These two have no form over ranks, and any of their axes may have size 1.
    mask: Annotated[Array, Role(("batch", "heads", "rows", "columns"))] = None
    bias: Annotated[Array, Role(("batch", "heads", "rows", "columns"), differentiable=True)] = None
    page_table: Annotated[Array, Role(("batch", "keys"))] = None  # with it, the first axis of k and v is their pages
    # A front-end makes these from dropout's seed.
    q_draws: Annotated[Array, Role(("batch", "queries", "heads"))] = None
    k_draws: Annotated[Array, Role(("batch", "keys"))] = None

    @property
    def key_count(self) -> int:
        return self.k.shape[1] if self.page_table is None else self.k_ids.shape[1]

    def given(self) -> dict[str, Array]:
        return {name: x for name, x in zip(self._fields, self, strict=True) if x is not None}

    def differentiable(self) -> dict[str, Array]:
        return {name: x for name, x in self.given().items() if ROLES[name].differentiable}

    def with_gradients(self, spec: Spec) -> dict[str, Array]:
        """Those that the backward pass gives one for."""
        return (self._replace(bias=None) if spec.constant_bias else self).differentiable()


ROLES: dict[str, Role] = {name: x.__metadata__[0] for name, x in get_type_hints(Operands, include_extras=True).items()}
OPTIONS = tuple(field.name for field in dataclasses.fields(Spec))
_DERIVED = ("q_ids", "k_ids", "scale_array", "q_draws", "k_draws")
_KEYWORD_OPERANDS = tuple(name for name in ROLES if name not in _DERIVED)
_PARSED = (*OPTIONS, *_KEYWORD_OPERANDS, "window", "segment_ids", "q_positions", "k_positions", "sparse", "return_lse")
_PARSED += ("seed",)


def parse(fw: Framework, arguments: Mapping[str, Any]) -> tuple[Operands, Spec]:
    """From a public function's arguments, by name."""
    if unknown := [name for name in arguments if name not in _PARSED]:
        raise AssertionError(f"{unknown[0]} is a field of neither Spec nor Operands, and would be ignored")
    validate.flag("return_lse", arguments["return_lse"])
    options = {name: arguments[name] for name in OPTIONS if name in arguments}
    arrays = {name: arguments.get(name) for name in _KEYWORD_OPERANDS}
    options["left"], options["right"] = parse_window(arguments["window"])
    options["scale"], arrays["scale_array"] = parse_scale(fw, options["scale"], arrays["q"])
    if "q_positions" in arguments:
        options["causal"] = options["positions"] = True
        arrays["q_ids"], arrays["k_ids"] = arguments["q_positions"], arguments["k_positions"]
    else:
        arrays["q_ids"], arrays["k_ids"] = parse_segments(arguments["segment_ids"])
    for name in ("mask", "bias"):
        if (x := arrays[name]) is not None and fw.is_array(x) and x.ndim < 4:
            arrays[name] = x[(None,) * (4 - x.ndim)]
    if arguments.get("sparse") is not None:
        options |= _parse_sparse(arguments)
    if isinstance(options.get("block_size"), _Default):
        options["block_size"] = Spec.block_size if arrays["block_indices"] is None else NOSA_BLOCK_SIZE
    return Operands(**arrays), Spec(**options)


def parse_scale(fw: Framework, scale: Any, q: Array) -> tuple[float | None, Array | None]:
    """As a number, or else as an array that only the kernel reads."""
    if scale is None:
        return None, None
    stays_array = fw.is_array(scale) and (scale.ndim > 0 or fw.is_unread(scale, q))
    return (None, scale) if stays_array else (plain("scale", scale), None)


def _parse_sparse(arguments: Mapping[str, Any]) -> dict[str, Any]:
    sparse, block_size = arguments["sparse"], arguments["block_size"]
    if not isinstance(sparse, Mapping):
        raise validate.wrong_type("sparse", sparse, "a dict of estimate_block_mask's keywords")
    keywords = {**ESTIMATE_DEFAULTS, "causal": arguments["causal"], "block_size": block_size}
    for name, value in sparse.items():
        validate.one_of("a key of sparse", name, tuple(keywords))
        keywords[name] = plain(name, value)
    if not isinstance(block_size, _Default) and keywords["block_size"] != block_size:
        raise validate.invalid("sparse['block_size']", keywords["block_size"], f"{block_size}, as block_size is")
    validate.one_of("method", keywords["method"], ESTIMATE_METHODS)
    return {name if name == "block_size" else f"sparse_{name}": x for name, x in keywords.items()}


def parse_window(window: Any) -> tuple[int, int]:
    if window is None:
        return -1, -1
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise validate.invalid("window", window, "None or a pair (left, right)")
    validate.integer("window[0]", window[0], -1)
    validate.integer("window[1]", window[1], -1)
    return window[0], window[1]


def parse_segments(segment_ids: Any) -> tuple[Array | None, Array | None]:
    if not isinstance(segment_ids, tuple | list):
        return segment_ids, segment_ids
    if len(segment_ids) != 2 or segment_ids[0] is None or segment_ids[1] is None:
        raise validate.wrong_type("segment_ids", segment_ids, "an array or a pair of arrays")
    return segment_ids[0], segment_ids[1]
