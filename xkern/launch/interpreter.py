"""Runs a launch plan on host memory in Triton's interpreter."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from xkern.launch.plan import Launch
from xkern.launch.signature import TRITON_TYPES, arguments_of, scalar_dtype

# The interpreter is not re-entrant, and XLA's own threads flush subnormals to zero. One thread,
# started from the importing one, answers both.
_WORKER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="xkern-interpreter")
_WORKER.submit(int).result()


def interpret(plan: Launch, buffers: Sequence[tuple[int, str]]) -> None:
    """`buffers` holds the address and dtype of the inputs and then of the outputs."""
    _WORKER.submit(_run, plan, buffers).result()


def _run(plan: Launch, buffers: Sequence[tuple[int, str]]) -> None:
    given = arguments_of(plan)
    pointers = [_tensor(address, "uint64", tl.pointer_type(tl.dtype(_type_name(dtype)))) for address, dtype in buffers]
    scalars = [_tensor(x, scalar_dtype(x), tl.dtype(_type_name(scalar_dtype(x)))) for x in given.scalars]
    input_count = len(buffers) - len(plan.outputs)
    # Kernels compute on infinities and masked lanes on purpose.
    with np.errstate(all="ignore"), _patching_once(), _without_idle_checks():
        given.kernel[(plan.programs,)](*pointers[:input_count], *scalars, *pointers[input_count:], **given.constants)


@contextlib.contextmanager
def _patching_once() -> Iterator[None]:
    """The interpreter patches `triton.language` anew at each helper call, which takes most of its time."""
    patch, scopes = interpreter._patch_lang, {}

    def once_for_each_module(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    interpreter._patch_lang = once_for_each_module
    try:
        yield
    finally:
        interpreter._patch_lang = patch


@contextlib.contextmanager
def _without_idle_checks() -> Iterator[None]:
    """The interpreter checks all integer arithmetic for overflow, and outside debug mode drops the verdict."""
    builder = interpreter.interpreter_builder
    options = builder.options
    builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)
    try:
        yield
    finally:
        builder.options = options


def _type_name(dtype: str) -> str:
    return TRITON_TYPES[dtype] if "float" in dtype else dtype


def _tensor(value: Any, storage: str, triton_type: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value], storage), triton_type), triton_type)
