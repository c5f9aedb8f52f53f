"""Keeps an op's arrays sharded along the axes that it treats independently. XLA would gather a kernel's operands.

Each array is described by a string with a letter for each axis: "b.h." is independent along b and h, and needs the
other two whole. Axes with one letter may differ in size, as grouped heads do, and an axis of size 1 broadcasts.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_api._runtime.framework import JaxFramework
from jax_api._runtime.transforms import vary_together
from xkern.framework import Target

Split = dict[str, tuple[Any, ...]]  # a letter -> its mesh axes


def names(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def letters(count: int) -> str:
    return string.ascii_letters[:count]


def is_opaque(target: Target) -> bool:
    """Off a GPU an op is made of XLA's own operations, which it partitions itself."""
    return target.gpu and jax.device_count() > 1


def over_explicit_axes(function: Callable[..., Any], inputs: Any, outputs: Any, *arguments: Any) -> Any:
    """For use inside `jit` and outside `custom_vjp`. `inputs` and `outputs` have a string for each array."""
    arrays, tree = jax.tree.flatten(arguments)
    shardings = [jax.typeof(x).sharding for x in arrays]
    mesh = next((x.mesh for x in shardings if any(x.spec)), None)
    if mesh is None:
        return function(*arguments)
    labels, shapes = jax.tree.leaves(inputs), [x.shape for x in arrays]
    split = _split(mesh, labels, shapes, [x.spec for x in shardings])
    specs = [_spec(split, *x) for x in zip(labels, shapes, strict=True)]
    explicit = {name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind == AxisType.Explicit}
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda *arrays: function(*jax.tree.unflatten(tree, arrays)),
            in_specs=tuple(specs),
            out_specs=jax.tree.map(lambda label: P(*(split.get(x) for x in label)), outputs),
            axis_names=explicit,
        )(*map(jax.sharding.reshard, arrays, specs))


def over_auto_axes(
    fw: JaxFramework, backend: str | None, function: Callable[..., Any], inputs: Any, outputs: Any, *arguments: Any
) -> Any:
    """For use inside `custom_vjp` and `custom_vmap`. A result that lacks a letter is a sum over it."""
    arrays, tree = jax.tree.flatten(arguments)
    if not is_opaque(fw.target(arrays[0])) or jax.sharding.get_abstract_mesh().manual_axes:
        return function(*jax.tree.unflatten(tree, [traced_for(fw, backend, arrays[0]), *arrays[1:]]))
    labels, (results, result_tree) = jax.tree.leaves(inputs), jax.tree.flatten(outputs)
    if not any(x.isalpha() for label in labels for x in label) or any(x.size == 0 for x in arrays):
        return function(*arguments)

    @jax.jit  # custom_partitioning takes no constants
    def whole(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, arrays)))

    def partition(mesh: Any, operands: Any, wanted: Any) -> Any:
        every = [*operands, *wanted]
        shapes = [x.shape for x in every]
        split = _split(mesh, labels + results, shapes, [getattr(x.sharding, "spec", P()) for x in every])
        specs = [_spec(split, *x) for x in zip(labels + results, shapes, strict=True)]

        def on_shards(*arrays: Any) -> list[Any]:
            lacking = [[a for axes in split.values() if axes not in map(names, x) for a in axes] for x in specs]
            pairs = zip(whole(*arrays), lacking[len(labels) :], strict=True)
            return [lax.psum(x.astype("float32"), tuple(axes)).astype(x.dtype) if axes else x for x, axes in pairs]

        shardings = [NamedSharding(mesh, x) for x in specs]
        return mesh, on_shards, shardings[len(labels) :], tuple(shardings[: len(labels)])

    def rule(_mesh: Any, operands: Any, wanted: Any) -> Any:
        return _rule(labels, results, [tuple(x.shape) for x in (*operands, *wanted)])

    partitioned = custom_partitioning(lambda *x: whole(*x))
    partitioned.def_partition(partition, sharding_rule=rule)
    return jax.tree.unflatten(result_tree, jax.custom_batching.sequential_vmap(lambda *x: partitioned(*x))(*arrays))


def without_gradient(
    fw: JaxFramework,
    backend: str | None,
    function: Callable[..., Any],
    axes: Callable[..., tuple[Any, Any]],
    mappable: Callable[..., Any],
    *arguments: Any,
) -> Any:
    """Over both kinds of axes. `axes` gives the inputs' and outputs' strings, and `mappable` the rule for `vmap`."""
    compute = mappable(lambda *x: over_auto_axes(fw, backend, function, *axes(*x), *x))
    return over_explicit_axes(lambda *x: compute(*vary_together(x)), *axes(*arguments), *lax.stop_gradient(arguments))


def _units(labels: Sequence[str], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Into how many independent parts each letter divides."""
    units: dict[str, int] = {}
    for label, shape in zip(labels, shapes, strict=True):
        units |= {x: math.gcd(units.get(x, 0), n) for x, n in zip(label, shape, strict=True) if x != "." and n > 1}
    return units


def _split(mesh: Any, labels: Sequence[str], shapes: Sequence[Sequence[int]], specs: Sequence[P]) -> Split:
    """Each letter is split as the first array has it that is sharded there."""
    units, split = _units(labels, shapes), Split()
    for label, spec in zip(labels, specs, strict=True):
        for letter, entry in zip(label, spec, strict=False):
            axes = [x for x in names(entry) if not any(x in taken for taken in split.values())]
            while axes and units.get(letter, 1) % math.prod(mesh.shape[x] for x in axes):
                axes.pop()
            if axes and letter in units:
                split.setdefault(letter, tuple(axes))
    return split


def _spec(split: Split, label: str, shape: Sequence[int]) -> P:
    return P(*(split.get(letter) if size > 1 else None for letter, size in zip(label, shape, strict=True)))


def _rule(inputs: list[str], outputs: list[str], shapes: list[tuple[int, ...]]) -> tuple[str, dict[str, Any]]:
    """In Shardy's notation, which propagates the shardings through the op."""
    units, whole, sizes = _units(inputs + outputs, shapes), list[str](), dict[str, int]()

    def factor(letter: str, size: int) -> str:
        if size > 1 and size == units.get(letter):
            return letter
        whole.append(own := f"x{len(whole)}")
        if size <= 1 or units.get(letter, 1) == 1:
            return own
        sizes.update({letter: units[letter], own: size // units[letter]})
        return f"({letter} {own})"

    texts = [" ".join(map(factor, label, shape)) for label, shape in zip(inputs + outputs, shapes, strict=True)]
    alone = {x for text in texts for x in text.split()}
    keywords = {name: size for name, size in sizes.items() if name not in alone}
    return f"{', '.join(texts[: len(inputs)])} -> {', '.join(texts[len(inputs) :])}", keywords


def traced_for(fw: JaxFramework, backend: str | None, x: Any) -> Any:
    """`x`, in a program that cannot be lowered for a GPU if `"auto"` has chosen for another device."""
    return x if fw.target(x).gpu or backend == "portable" else _not_for_gpus.bind(x)


def _refuse_gpu(*_: Any) -> Any:
    raise NotImplementedError(
        "xkern chose its backend for the default device, which is no NVIDIA GPU, and the program is lowered for one. "
        "Trace it where such a GPU is the default device, or pass backend='portable'"
    )


_not_for_gpus = Primitive("xkern_not_for_gpus")
_not_for_gpus.def_impl(lambda x: x)
_not_for_gpus.def_abstract_eval(lambda x: x)
mlir.register_lowering(_not_for_gpus, lambda _, x: [x])
mlir.register_lowering(_not_for_gpus, _refuse_gpu, platform="cuda")
batching.defvectorized(_not_for_gpus)
