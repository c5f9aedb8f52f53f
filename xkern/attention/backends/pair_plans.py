"""What the kernels' plans need for a dense mask, a dense bias and dropout."""

import dataclasses
import math
from typing import Any

import numpy as np

from xkern.attention.backends import plans
from xkern.attention.backends.plans import Shapes
from xkern.attention.problem import Problem
from xkern.launch.plan import ArraySpec, Launch, Output, cdiv, live_strides

NO_WORDS = dict.fromkeys(("words_b", "words_h", "words_outer", "words_inner"), 0)


def unit(x: ArraySpec | None, elements: int) -> int:
    """`elements` if that many keys can be loaded at once, else 1, or 0 without the array."""
    if x is None:
        return 0
    batch, head, row, column = live_strides(x)
    return elements if column == 1 and (batch | head | row | x.shape[3]) % elements == 0 else 1


def strides(name: str, x: ArraySpec | None, unit: int = 1) -> dict[str, int]:
    batch, head, row, column = live_strides(x) if x else (0, 0, 0, 0)
    unit = max(unit, 1)
    return {f"{name}_b": batch // unit, f"{name}_h": head // unit, f"{name}_q": row // unit, f"{name}_k": column}


def _matrix_strides(name: str, x: ArraySpec | None, unit: int) -> dict[str, int]:
    """As `kernels/attention/pairs.py` takes them."""
    return {key: -stride if key[-1] in "qk" else stride for key, stride in strides(name, x, unit).items()}


def dropout_arguments(problem: Problem) -> dict[str, Any]:
    return {"threshold": problem.drop_threshold, "boost": np.float32(1 / (1 - problem.dropout))}


def fixed_arguments(problem: Problem) -> dict[str, Any]:
    return {**strides("mask", None), **strides("bias", None), **dropout_arguments(problem), "page_count": 0}


def arguments(config: Any, shapes: Shapes) -> dict[str, int]:
    of_mask = _matrix_strides("mask", shapes.pair_mask, config.mask_unit)
    return of_mask | _matrix_strides("bias", shapes.pair_bias, config.bias_unit)


def _packed_tiles(config: Any, shapes: Shapes, mask: ArraySpec) -> tuple[int, ...]:
    """The packed mask's batch, heads, outer tiles and inner tiles, with 1 for an axis that is broadcast."""
    _, _, outer_tiles, width = plans.list_shape(config, shapes)
    outer, inner = live_strides(mask)[:1:-1] if config.by_keys else live_strides(mask)[2:]
    return *plans.distinct_matrices(mask), outer_tiles if outer else 1, width - 2 if inner else 1


def word_strides(config: Any, shapes: Shapes, mask: ArraySpec) -> dict[str, int]:
    counts = _packed_tiles(config, shapes, mask)
    return {name: math.prod(counts[n + 1 :]) if counts[n] > 1 else 0 for n, name in enumerate(NO_WORDS)}


def mask_states(config: Any, shapes: Shapes, mask: ArraySpec, packs: bool) -> Launch:
    (batch, heads), (_, _, outer_tiles, width) = plans.distinct_matrices(mask), plans.list_shape(config, shapes)
    outer, inner = shapes.band[1::-1] if config.by_keys else shapes.band[:2]
    given = {
        **_matrix_strides("mask", mask, config.mask_unit), "heads": heads, "outer_tiles": outer_tiles,
        "inner_tiles": width - 2, "outer_length": outer, "inner_length": inner,
        **word_strides(config, shapes, mask), "PACKS": packs, "cfg": dataclasses.replace(config, segmented=False),
    }  # fmt: skip
    count = batch * heads * outer_tiles * (width - 2)
    words = Output((*_packed_tiles(config, shapes, mask), config.block_m, 4), "int32") if packs else None
    return Launch("attention.pairs.summarize_mask", count, given, (Output((count,), "uint8"), words))


def bias_grad(main: Launch, shapes: Shapes, bias: ArraySpec, blocks: ArraySpec | None) -> Launch:
    """From the plan for dQ. A bias that is one row or column gets an fp32 term for each head, to fill the GPU."""
    config, (batch, q_size, heads, _), k_size = main.arguments["cfg"], shapes.q.shape, shapes.k.shape[1]
    if not config.fp32 and max(config.dim, config.v_dim) <= 128:  # each tile reads its own rows of four arrays
        config = dataclasses.replace(config, block_n=max(config.block_n, config.block_m))
    sums_rows, sums_columns = bias.shape[2] < q_size, bias.shape[3] < k_size
    result = Output((batch, heads, *bias.shape[2:]), "float32") if sums_rows or sums_columns else Output(*bias[::2])
    tiles = cdiv(q_size, config.block_m), cdiv(k_size, config.block_n)
    q_steps, k_steps = tiles[0] if sums_rows else 1, tiles[1] if sums_columns else 1
    given = {
        **main.arguments, **strides("blocks", blocks), "choices": shapes.choices,
        "batch_steps": batch // result.shape[0], "head_steps": heads // result.shape[1],
        "q_steps": q_steps, "k_steps": k_steps,
        "SUMS_ROWS": sums_rows, "SUMS_COLUMNS": sums_columns, "INDEXED": config.selected,
        "cfg": dataclasses.replace(config, selected=False, listed=False),
    }  # fmt: skip
    programs = result.shape[0] * result.shape[1] * (tiles[0] // q_steps) * (tiles[1] // k_steps)
    return Launch("attention.bias_grad.bias_grad", programs, given, (result,), main.warps)
