"""Error feedback: what quantization has lost of this rank's gradients is added to the next step's."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime import communicator, compat
from torch_api._runtime.agreement import describe
from torch_api._runtime.framework import TORCH
from xkern import validate
from xkern.launch.plan import cdiv
from xkern.parallel import feedback
from xkern.parallel.collectives import Options, Transport, narrowed

_STATE_VERSION = 1


class _Reduced(NamedTuple):
    """One bucket of the latest backward pass."""

    residuals: Tensor
    overflowed: Tensor
    restored: Tensor  # whether `residuals` are those from before this step


class ErrorFeedback:
    """The state, which every rank saves and restores for itself.

    A step in which any bucket overflows is skipped, so nothing that it lost may count. A bucket that overflowed keeps
    its old residuals. The others start again from zero, since keeping their old ones too would double the memory.
    """

    kind: str

    def __init__(self) -> None:
        self._owner = {"kind": self.kind, "rank": dist.get_rank(), "world_size": dist.get_world_size()}
        self._residuals: dict[str, Tensor] = {}
        self._pass: list[_Reduced] = []
        self._reduced_keys: set[str] = set()
        self._earlier_overflow: Tensor | None = None  # of the gradients that this pass adds to, if there are any

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. Residuals to come are zeros, so that a checkpoint can be read into it."""
        self._forget_if_skipped()
        residuals = {key: torch.zeros(size, dtype=torch.float32, device="cpu") for key, size in self._missing().items()}
        residuals |= {key: x.to("cpu", copy=True) for key, x in self._residuals.items()}
        return {"version": _STATE_VERSION, **self._owner, "residuals": residuals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, wanted in {"version": _STATE_VERSION, **self._owner}.items():
            if state.get(name) != wanted:
                raise validate.invalid(f"state[{name!r}]", state.get(name), repr(wanted))
        for key, x in state["residuals"].items():
            validate.array(TORCH, f"state['residuals'][{key!r}]", x, ("float32",))
            if x.ndim != 1 or not self._is_key(key, len(x)):
                raise ValueError(f"state has a residual {key!r} of shape {tuple(x.shape)}, which this model lacks")
        self._residuals = {key: x.clone() for key, x in state["residuals"].items()}
        self._pass, self._reduced_keys = [], set()

    def _missing(self) -> dict[str, int]:
        """The size of each residual that the first step will make."""
        raise NotImplementedError

    def _is_key(self, key: str, size: int) -> bool:
        raise NotImplementedError

    def _note_earlier_gradients(self, parameters: Iterable[Tensor]) -> None:
        """With gradient accumulation, a step has several backward passes."""
        grads = [getattr(x.grad, "to_local", x.grad.detach)() for x in parameters if x.grad is not None]
        dense = [x for x in grads if not x.is_sparse]
        self._earlier_overflow = ~torch.nn.utils.get_total_norm(dense).isfinite() if dense else None

    def _begin(self, keys: Iterable[str]) -> bool:
        """Whether this bucket is the first of a backward pass."""
        if not self._reduced_keys.isdisjoint(keys):
            self._forget_if_skipped()
            self._pass, self._reduced_keys = [], set()
        self._reduced_keys.update(keys)
        return not self._pass

    def _forget_if_skipped(self) -> None:
        if self._pass:
            applied = ~torch.stack([bucket.overflowed for bucket in self._pass]).any()
            for bucket in self._pass:
                bucket.residuals.mul_(applied | bucket.restored)

    def _reduce(
        self,
        collective: Callable[[Transport, Tensor], tuple[Tensor, Tensor]],
        x: Tensor,
        sizes: Mapping[str, int],
        group: Any,
        options: Options,
        witnesses: Iterable[Any] = (),
    ) -> Tensor:
        """`sizes` names the consecutive parts of `x`. An overflow is made known within each group of `witnesses`."""
        zeros = functools.partial(x.new_zeros, dtype=torch.float32)
        old = torch.cat(
            [self._residuals[k].to(x.device) if k in self._residuals else zeros(n) for k, n in sizes.items()]
        )
        comm = communicator.find(communicator.identify(group)[0])
        comm.agree(describe("a reduction with error feedback", {"x": x, **options._asdict()}))
        result, lost = collective(Transport(comm), x + old)
        result = narrowed(TORCH, result, TORCH.dtype(x), options)

        overflowed = ~(lost.isfinite().all() & result.isfinite().all())
        if self._earlier_overflow is not None:
            overflowed |= self._earlier_overflow.to(x.device)
        for witness in witnesses:
            dist.all_reduce(overflowed.view(torch.uint8), dist.ReduceOp.MAX, witness)
        kept = torch.where(overflowed, old, lost)
        self._pass.append(_Reduced(kept, overflowed, overflowed & (self._earlier_overflow is None)))
        self._residuals.update(zip(sizes, kept.split(list(sizes.values())), strict=True))
        return result


class FsdpFeedback(ErrorFeedback):
    """One residual for each module. FSDP2 leaves out parameters that got no gradient, so its key has its size."""

    kind = "fsdp"

    def __init__(self, modules: Mapping[str, Any]) -> None:
        super().__init__()
        self._modules = modules

    def reduce_scatter(self, name: str, x: Tensor, group: Any, options: Options) -> Tensor:
        key = f"{name}/{len(x)}"
        if self._begin([key]):
            self._note_earlier_gradients(x for m in self._modules.values() for x in compat.fsdp_bucket(m).parameters)
        for other in [other for other in self._residuals if other != key and _module_of(other) == name]:
            del self._residuals[other]  # a fresh hook would not know to ask a checkpoint for it
        # Only the owner of a slice sees its overflow, but the step is skipped on the whole mesh.
        mesh = compat.fsdp_bucket(self._modules[name]).parameters[0].device_mesh

        def collective(transport: Transport, total: Tensor) -> tuple[Tensor, Tensor]:
            return feedback.reduce_scatter(TORCH, transport, total, options)

        return self._reduce(collective, x, {key: len(x)}, group, options, mesh.get_all_groups())

    def _missing(self) -> dict[str, int]:
        # Modules that were sharded together have one bucket, which goes by the last name.
        buckets = {
            id(x.parameters[0]): (name, x.size)
            for name, m in self._modules.items()
            if (x := compat.fsdp_bucket(m)).size
        }
        present = set(map(_module_of, self._residuals))
        return {f"{name}/{size}": size for name, size in buckets.values() if name not in present}

    def _is_key(self, key: str, size: int) -> bool:
        return key.endswith(f"/{size}") and _module_of(key) in self._modules


def _module_of(key: str) -> str:
    return key.rpartition("/")[0]


class DdpFeedback(ErrorFeedback):
    """One residual for each parameter.

    DDP rebuilds its buckets after a process's first step. For a resumed run to repeat the bits of an uninterrupted one,
    neither the groups that share a scale nor the ranks that sum them may depend on the buckets.
    """

    kind = "ddp"

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._parameters = dict(model.named_parameters())
        self._names: dict[Tensor, str] = {x: name for name, x in self._parameters.items()}
        self._numbers = {name: number for number, name in enumerate(self._parameters)}
        self._deals: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}
        sparse = {id(x) for m in model.modules() if getattr(m, "sparse", False) is True for x in m.parameters(False)}
        self._sizes = {k: x.numel() for k, x in self._parameters.items() if x.requires_grad and id(x) not in sparse}

    def before_forward(self, *_: Any) -> None:
        self._note_earlier_gradients(self._parameters.values())

    def all_reduce(self, bucket: dist.GradBucket, group: Any, options: Options) -> Tensor:
        sizes = {self._names[x]: x.numel() for x in bucket.parameters()}
        self._begin(sizes)
        width, lengths = options.fmt.group, list(sizes.values())

        def collective(transport: Transport, total: Tensor) -> tuple[Tensor, Tensor]:
            order, back = self._deal(sizes, width, transport.comm.size, total.device)
            zeros = total.new_zeros(width)
            pieces = [piece for x in total.split(lengths) for piece in (x, zeros[: -len(x) % width])]
            dealt = torch.cat([*pieces, zeros]).view(-1, width)[order].view(-1)
            result, lost = (
                torch.cat(x.view(-1, width)[back].view(-1).split(list(map(len, pieces)))[::2])
                for x in feedback.all_reduce(TORCH, transport, dealt, options)
            )
            return result, lost

        return self._reduce(collective, bucket.buffer(), sizes, group, options)

    def _deal(self, sizes: Mapping[str, int], width: int, ranks: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Deals each parameter's groups to the ranks in turn. Returns their order, and each one's place in that.

        Every rank gets as many, filled up with the group after the last.
        """
        if (key := tuple(sizes)) not in self._deals:
            turns = [
                torch.arange(cdiv(size, width), device="cpu") + self._numbers[name] for name, size in sizes.items()
            ]
            owners = torch.cat(turns) % ranks
            hands = owners.argsort(stable=True).split(owners.bincount(minlength=ranks).tolist())
            order = torch.nn.utils.rnn.pad_sequence(list(hands), batch_first=True, padding_value=len(owners)).view(-1)
            self._deals[key] = order.to(device), order.argsort()[: len(owners)].to(device)
        return self._deals[key]

    def _missing(self) -> dict[str, int]:
        return {key: size for key, size in self._sizes.items() if key not in self._residuals}

    def _is_key(self, key: str, size: int) -> bool:
        return key in self._parameters and self._parameters[key].numel() == size
