"""Makes sure that the ranks which split a model's tokens were all given the same ones, and the same weights."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import fingerprint
from torch_api._runtime.agreement import describe
from torch_api._runtime.communicator import Group, find, identify
from torch_api._runtime.library import define

_SLOTS = 32  # the message has one size, so that it arrives whatever each rank was given
_COLUMNS = 16  # of a matrix of weights
_ADVICE = (
    "all need the same inputs and weights, so one seed and one sampler for the whole group, such as sp.sampler or, "
    "for a pipeline, generator=torch.Generator().manual_seed(0), and in training DDP or FSDP to average the gradients"
)


_unsettled: dict[str, Callable[[], None]] = {}  # by group: the verdict on a comparison that nobody has waited for


def check_same(inputs: Mapping[str, Any], group: Group, waits: bool = True) -> Tensor | None:
    """Raises on every rank unless all hold these tensors, floats up to rounding.

    Unless it `waits` for the GPU, the group's next check or `settle` raises. The result says on the GPU if all is well.
    """
    if (name := identify(group)[0]) is None:
        return None
    listed = [(label, x if isinstance(x, list | tuple) else [x]) for label, x in inputs.items()]
    named = sorted(((label, x) for label, xs in listed for x in xs if isinstance(x, Tensor)), key=lambda x: x[0])
    return _check([x.detach() for _, x in named], "\n".join(label for label, _ in named), name, waits)


def settle(group: str | None) -> None:
    if group in _unsettled:
        _unsettled.pop(group)()


def sample_weights(model: torch.nn.Module) -> dict[str, Tensor | None]:
    """For `check_same`: a little of each matrix's first row, and of its last, which a resized embedding has drawn anew.

    A shard, as under FSDP, is of another type. They go as bytes, since one step changes them by less than rounding may.
    """
    matrices = [x.detach() for x in model.parameters() if type(x) is torch.nn.Parameter and x.ndim > 1]
    samples = [x[:: max(len(x) - 1, 1), :_COLUMNS].flatten() for x in matrices if x.device == matrices[0].device]
    return {"weights": torch.cat(samples).view(torch.uint8) if samples and not samples[0].is_meta else None}


def _device(tensors: list[Tensor]) -> torch.device:
    return next((x.device for x in tensors if x.is_cuda), tensors[0].device if tensors else torch.device("cpu"))


def _compare(tensors: list[Tensor], labels: str, group: str, waits: bool) -> Tensor:
    comm, names, device = find(group), labels.splitlines(), _device(tensors)
    is_capturing = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
    if not is_capturing:
        settle(group)
    comm.agree(describe("a comparison of the model's inputs", {}))
    if not tensors or is_capturing:
        return torch.ones((), dtype=torch.bool, device=device)
    shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in zip(names, tensors, strict=True))
    message = torch.zeros(1 + _SLOTS, fingerprint.WIDTH, dtype=torch.float64, device=device)
    message[0].fill_(zlib.crc32(shapes.encode()))
    for n, x in enumerate(tensors):
        message[1 + n % _SLOTS].add_(fingerprint.of(x).to(device, non_blocking=True))
    found = comm.all_gather(message.view(1, -1)).view(-1, *message.shape)
    rounding = [0.0, *(0.0 if fingerprint.is_exact(x) else fingerprint.ROUNDING for x in tensors[:_SLOTS])]
    found, allowed = found[:, : len(rounding)], torch.tensor(rounding, device="cpu").to(device, non_blocking=True)
    differs = (found - found[0]).norm(dim=2) > allowed * found[0].norm(dim=1)
    on_host = differs.to("cpu", non_blocking=differs.is_cuda)
    copied = torch.cuda.current_stream(device).record_event() if differs.is_cuda else None

    def judge() -> None:
        if copied is not None:
            copied.synchronize()
        for rank, slot in on_host.nonzero().tolist():
            what = f"different {names[slot - 1]}" if slot else f"inputs of different shapes, here {shapes}"
            raise ValueError(f"ranks 0 and {rank} have {what}; {_ADVICE}")

    _unsettled[group] = judge
    if waits or copied is None:
        settle(group)
    return ~differs.any()


_check = define(
    "check_same_inputs(Tensor[] tensors, str names, str group, bool waits) -> Tensor",
    _compare,
    lambda tensors, *_: torch.empty((), dtype=torch.bool, device=_device(tensors)),
    ordered=True,
)
