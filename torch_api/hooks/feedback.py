"""Error feedback: what quantization has lost of this rank's gradients is added to later steps'."""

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
from xkern.parallel import bounded_feedback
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
        self._residuals: dict[Any, Tensor] = {}  # one for each parameter
        self._pass: list[_Reduced] = []
        self._reduced_keys: set[str] = set()
        self._earlier_overflow: Tensor | None = None  # of the gradients that this pass adds to, if there are any

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. Residuals to come are zeros, so that a checkpoint can be read into it."""
        self._forget_if_skipped()
        return {"version": _STATE_VERSION, **self._owner, "residuals": self._stored()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, wanted in {"version": _STATE_VERSION, **self._owner}.items():
            if state.get(name) != wanted:
                raise validate.invalid(f"state[{name!r}]", state.get(name), repr(wanted))
        for key, x in state["residuals"].items():
            validate.array(TORCH, f"state['residuals'][{key!r}]", x, ("float32",))
            if x.ndim != 1 or not self._is_key(key, len(x)):
                raise ValueError(f"state has a residual {key!r} of shape {tuple(x.shape)}, which this model lacks")
        self._restore({key: x.clone() for key, x in state["residuals"].items()})
        self._pass, self._reduced_keys = [], set()

    def _stored(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _restore(self, stored: dict[str, Tensor]) -> None:
        self._residuals = stored

    def _joined(self, sizes: Mapping[Any, int], rows: int, device: torch.device | str) -> Tensor:
        """The residuals side by side, each cut into that many rows."""
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device=device)
        parts = [self._residuals[k].to(device) if k in self._residuals else zeros(n) for k, n in sizes.items()]
        return torch.cat([x.reshape(rows, -1) for x in parts], 1).view(-1)

    def _keep(self, joined: Tensor, sizes: Mapping[Any, int], rows: int) -> None:
        parts = joined.view(rows, -1).split([size // rows for size in sizes.values()], 1)
        self._residuals.update(zip(sizes, parts, strict=True))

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
        collective: Callable[[Transport, Tensor, Tensor], tuple[Tensor, Tensor]],
        x: Tensor,
        sizes: Mapping[Any, int],
        rows: int,
        group: Any,
        options: Options,
        witnesses: Iterable[Any] = (),
    ) -> Tensor:
        """`sizes` names the parts of each of the `rows` of `x`. Each group of `witnesses` learns of an overflow."""
        old, comm = self._joined(sizes, rows, x.device), communicator.find(communicator.identify(group)[0])
        comm.agree(describe("a reduction with error feedback", {"x": x, **options._asdict()}))
        result, lost = collective(Transport(comm), x.float(), old)
        result = narrowed(TORCH, result, TORCH.dtype(x), options)

        overflowed = ~(lost.isfinite().all() & result.isfinite().all())
        if self._earlier_overflow is not None:
            overflowed |= self._earlier_overflow.to(x.device)
        for witness in witnesses:
            dist.all_reduce(overflowed.view(torch.uint8), dist.ReduceOp.MAX, witness)
        kept = torch.where(overflowed, old, lost)
        self._pass.append(_Reduced(kept, overflowed, overflowed & (self._earlier_overflow is None)))
        self._keep(kept, sizes, rows)
        return result


class FsdpFeedback(ErrorFeedback):
    """FSDP2 leaves parameters that got no gradient out of a module's bucket. The state has each bucket whole."""

    kind = "fsdp"

    def __init__(self, modules: Mapping[str, Any]) -> None:
        super().__init__()
        # Modules that were sharded together have one bucket, which goes by the last name.
        buckets = {id(x[0][0]): name for name, module in modules.items() if (x := compat.fsdp_bucket(module))}
        self._modules = {name: modules[name] for name in buckets.values()}
        # Buckets of some of a module's parameters, as 0.1.0 stored them. The first of that size says of which.
        self._unplaced: dict[str, Tensor] = {}

    def _sizes(self, name: str, is_in: Callable[[Tensor], bool]) -> dict[tuple[str, int], int]:
        return {(name, n): size for n, (x, size) in enumerate(compat.fsdp_bucket(self._modules[name])) if is_in(x)}

    def reduce_scatter(self, name: str, x: Tensor, group: Any, options: Options) -> Tensor:
        present, rows = set(map(id, compat.fsdp_parameters_in_reduction())), group.size()
        sizes = self._sizes(name, lambda parameter: id(parameter) in present)
        if self._begin([name]):
            self._note_earlier_gradients(x for m in self._modules.values() for x, _ in compat.fsdp_bucket(m))
        if (stored := self._unplaced.pop(f"{name}/{len(x)}", None)) is not None:
            self._keep(self._joined(sizes, rows, x.device) + stored.to(x.device), sizes, rows)
        collective = functools.partial(bounded_feedback.reduce_scatter, TORCH, options=options)
        # Only the owner of a slice sees its overflow, but the step is skipped on the whole mesh.
        mesh = compat.fsdp_bucket(self._modules[name])[0][0].device_mesh
        return self._reduce(collective, x, sizes, rows, group, options, mesh.get_all_groups())

    def _whole_buckets(self) -> dict[str, tuple[dict[Any, int], int]]:
        """By their key in the state: the sizes, and the rows."""
        buckets = {name: self._sizes(name, lambda x: x.requires_grad) for name in self._modules}
        return {
            f"{name}/{sum(sizes.values())}": (sizes, compat.fsdp_shard_count(self._modules[name]))
            for name, sizes in buckets.items()
            if sizes
        }

    def _stored(self) -> dict[str, Tensor]:
        whole = {key: self._joined(sizes, rows, "cpu") for key, (sizes, rows) in self._whole_buckets().items()}
        return {key: x.to("cpu", copy=True) for key, x in self._unplaced.items()} | whole

    def _restore(self, stored: dict[str, Tensor]) -> None:
        self._residuals = {}
        for key, (sizes, rows) in self._whole_buckets().items():
            if key in stored:
                self._keep(stored.pop(key), sizes, rows)
        self._unplaced = stored

    def _is_key(self, key: str, size: int) -> bool:
        name = _module_of(key)
        is_known = key.endswith(f"/{size}") and name in self._modules
        return is_known and size <= sum(self._sizes(name, lambda _: True).values())


def _module_of(key: str) -> str:
    return key.rpartition("/")[0]


class DdpFeedback(ErrorFeedback):
    """DDP rebuilds its buckets after a process's first step.

    For a resumed run to repeat the bits of an uninterrupted one, neither the groups that share a scale nor the ranks
    that sum them may depend on the buckets.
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

        def collective(transport: Transport, gradient: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
            order, back = self._deal(sizes, width, transport.comm.size, gradient.device)
            zeros, padded = gradient.new_zeros(width), [n for length in lengths for n in (length, -length % width)]

            def dealt(flat: Tensor) -> Tensor:
                pieces = [piece for x in flat.split(lengths) for piece in (x, zeros[: -len(x) % width])]
                return torch.cat([*pieces, zeros]).view(-1, width)[order].view(-1)

            result, lost = (
                torch.cat(x.view(-1, width)[back].view(-1).split(padded)[::2])
                for x in bounded_feedback.all_reduce(TORCH, transport, dealt(gradient), dealt(old), options)
            )
            return result, lost

        return self._reduce(collective, bucket.buffer(), sizes, 1, group, options)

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

    def _stored(self) -> dict[str, Tensor]:
        sizes = self._sizes | {key: x.numel() for key, x in self._residuals.items()}
        return {key: self._joined({key: size}, 1, "cpu") for key, size in sizes.items()}

    def _is_key(self, key: str, size: int) -> bool:
        return key in self._parameters and self._parameters[key].numel() == size
