"""Attention's passes for tensors of one layout, each of which first has the ranks agree on the call."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.agreement import describe
from torch_api._runtime.binding import backend_variable
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import can_check_values
from xkern.attention.block import Gradients, Result
from xkern.attention.checks import check_pages
from xkern.attention.select import Selector
from xkern.attention.spec import ROLES, Operands, Spec
from xkern.parallel import attention
from xkern.parallel.communicator import Communicator

FORWARD, _BACKWARD = "ring_attention or parallel_attention", "attention's backward pass"
SIZES = ("seq_len", "joint_len")
_AS_USERS_SAY = {"q_ids": "segment_ids", "k_ids": "the keys' segment_ids", "left": "window[0]", "right": "window[1]"}
_AS_USERS_SAY["is_traced"] = "whether the call is compiled, or under a dispatch mode"


def settings(x: Tensor) -> Hashable:
    """The global state that decides what a call launches."""
    cuda = torch.backends.cuda
    switches = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), torch.are_deterministic_algorithms_enabled()
    return switches, x.dtype is torch.float32 and TORCH.tf32_allowed(), backend_variable()


def resized(spec: Spec, sizes: dict[str, Any]) -> Spec:
    is_same = all(getattr(spec, name) == x for name, x in sizes.items())
    return spec if is_same else dataclasses.replace(spec, **sizes)


def forward(
    selector: Selector, comm: Communicator, operands: Operands, spec: Spec, wants_lse: bool, **agreed: bool
) -> Callable[..., Result]:
    wants_lse |= spec.strategy == "ring"  # its LSEs never travel, so its ranks need not agree on this
    run = attention.plan_forward(selector, comm, operands, spec, wants_lse)
    run = _agreeing(FORWARD, run, comm, operands, spec, agreed | {"return_lse": wants_lse})

    def check_and_run(x: Operands) -> Result:
        if can_check_values(x.page_table):
            check_pages(x.page_table, x.k_ids, len(x.k))
        return run(x)

    return run if operands.page_table is None else check_and_run


def backward(selector: Selector, comm: Communicator, operands: Operands, spec: Spec) -> Callable[..., Gradients]:
    return _agreeing(_BACKWARD, attention.plan_backward(selector, comm, operands, spec), comm, operands, spec, {})


def _agreeing(function: str, run: Any, comm: Communicator, example: Operands, spec: Spec, agreed: Any) -> Any:
    if comm.size == 1:
        return run
    arguments = example._asdict() | vars(spec)
    if spec.positions:  # the ranks' caches may differ in size
        function, arguments["q_positions"] = "parallel_cached_attention", arguments.pop("q_ids")
        arguments |= {name: repr(tuple(x.shape[2:])) for name, x in example.given().items() if ROLES[name].travels}
    shared = ("block_mask", "sinks", "scale_array", *["q"] * spec.positions) if function != _BACKWARD else ()
    same = {f"the values of {x.removesuffix('_array')}": x for x in shared if arguments[x] is not None}
    description = describe(function, {_AS_USERS_SAY.get(name, name): x for name, x in (arguments | agreed).items()})

    def agree_and_run(operands: Operands, *rest: Any) -> Any:
        comm.agree(description, {label: getattr(operands, name) for label, name in same.items()})
        return run(operands, *rest)

    return agree_and_run
