"""Makes sure that the ranks which split a model's tokens were all given the same ones, and the same weights."""

import zlib
from collections.abc import Mapping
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
    "all need the same inputs and weights, so one seed and one sampler for the whole group, such as sp.sampler, "
    "and in training DDP or FSDP to average the gradients"
)


def check_same(inputs: Mapping[str, Any], group: Group) -> None:
    """Raises on every rank unless all hold these tensors, floats up to rounding. It makes the host wait."""
    if (name := identify(group)[0]) is None:
        return
    listed = [(label, x if isinstance(x, list | tuple) else [x]) for label, x in inputs.items()]
    named = sorted(((label, x) for label, xs in listed for x in xs if isinstance(x, Tensor)), key=lambda x: x[0])
    _check([x.detach() for _, x in named], "\n".join(label for label, _ in named), name)


def sample_weights(model: torch.nn.Module) -> dict[str, Tensor | None]:
    """For `check_same`: a little of each matrix's first row, and of its last, which a resized embedding has drawn anew.

    A shard, as under FSDP, is of another type. They go as bytes, since one step changes them by less than rounding may.
    """
    matrices = [x.detach() for x in model.parameters() if type(x) is torch.nn.Parameter and x.ndim > 1]
    samples = [x[:: max(len(x) - 1, 1), :_COLUMNS].flatten() for x in matrices if x.device == matrices[0].device]
    return {"weights": torch.cat(samples).view(torch.uint8) if samples and not samples[0].is_meta else None}


def _compare(tensors: list[Tensor], labels: str, group: str) -> None:
    comm, names = find(group), labels.splitlines()
    comm.agree(describe("a comparison of the model's inputs", {}))
    if not tensors or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
        return
    device = next((x.device for x in tensors if x.is_cuda), tensors[0].device)
    shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in zip(names, tensors, strict=True))
    message = torch.zeros(1 + _SLOTS, fingerprint.WIDTH, dtype=torch.float64, device=device)
    message[0].fill_(zlib.crc32(shapes.encode()))
    for n, x in enumerate(tensors):
        message[1 + n % _SLOTS] += fingerprint.of(x).to(device)
    found = comm.all_gather(message.view(1, -1)).view(-1, *message.shape).cpu()
    distances, sizes = (found - found[0]).norm(dim=2), found[0].norm(dim=1)
    for rank, row in enumerate(distances.tolist()):
        if row[0]:
            raise ValueError(f"ranks 0 and {rank} have inputs of different shapes, here {shapes}; {_ADVICE}")
        for name, x, distance, size in zip(names, tensors, row[1:], sizes[1:].tolist(), strict=False):
            if distance > (0 if fingerprint.is_exact(x) else fingerprint.ROUNDING * size):
                raise ValueError(f"ranks 0 and {rank} have different {name}; {_ADVICE}")


_check = define(
    "check_same_inputs(Tensor[] tensors, str names, str group) -> ()", _compare, lambda *_: None, ordered=True
)
