"""From dropout's seed to its draws, as ops."""

from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import communicator
from torch_api._runtime.agreement import describe
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define
from xkern.attention.select import helpers, offered
from xkern.attention.spec import Operands, Spec
from xkern.backends import choose, requested
from xkern.parallel import dropout


def seed_for(seed: Any, device: torch.device, group: str | None) -> Tensor:
    """An int64 on the device, so that a CUDA graph draws a new one each time it runs."""
    if seed is None:
        mine = torch.randint(2**62, (), device=device)
    elif isinstance(checked := dropout.checked_seed(TORCH, seed), Tensor):
        mine = checked.to(device, torch.int64)
    else:
        mine = torch.full((), checked, dtype=torch.int64, device=device)
    return mine if group is None else _of_the_group(mine, seed is None, group)


def with_draws(operands: Operands, spec: Spec, seed: Any, group: str | None) -> Operands:
    seed = seed_for(seed, operands.q.device, group)
    options = spec.layout, spec.seq_len, spec.joint_len, spec.backend, group
    q_draws, k_draws = _draw(seed, operands.q.shape[:3], *options), _draw(seed, operands.k.shape[:2], *options)
    return operands._replace(q_draws=q_draws, k_draws=k_draws)


def _share(seed: Tensor, is_drawn: bool, group: str) -> Tensor:
    comm = communicator.find(group)
    comm.agree(describe("attention with dropout", {"seed is None": is_drawn}), {} if is_drawn else {"seed": seed})
    return (comm.all_gather(seed.view(1, 1))[0, 0] if is_drawn else seed).clone()


def _compute(
    seed: Tensor, shape: list[int], layout: str, seq_len: int | None, joint_len: int, backend: Any, group: str | None
) -> Tensor:
    comm, spec = communicator.find(group), Spec(layout=layout, seq_len=seq_len, joint_len=joint_len)
    uses_kernel = choose(helpers(requested(backend, offered(TORCH))), TORCH.target(seed)) == "triton"
    words = seed.view(1).view(torch.int32)
    return dropout.draws(TORCH, words, tuple(shape), spec, comm.size, comm.rank, uses_kernel)


_of_the_group = define(
    "seed_of_the_group(Tensor seed, bool is_drawn, str group) -> Tensor",
    _share,
    lambda seed, *_: torch.empty_like(seed),
    ordered=True,
)
_draw = define(
    "dropout_draws(Tensor seed, SymInt[] shape, str layout, SymInt? seq_len, SymInt joint_len, str? backend, "
    "str? group) -> Tensor",
    _compute,
    lambda seed, shape, *_: seed.new_empty(shape, dtype=torch.int32),
)
