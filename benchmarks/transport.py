"""One rank of a group of 8 that sends to itself, which costs what a real transfer does, apart from time on a link.

What arrives is what was sent. That is the other ranks' data if all shards and all heads hold the same values.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import torch
import torch.distributed as dist

from jax_api._runtime.communicator import AxisCommunicator
from torch_api._runtime.communicator import GroupCommunicator
from xkern.check.processes import keep_to_loopback
from xkern.parallel.communicator import Collective, Communicator, PendingTransfer, Route, Shift

SIZE, AXIS = 8, "self"


@functools.cache
def join_alone() -> None:
    keep_to_loopback(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))


class _ToItself(Communicator):
    size = SIZE

    def __init__(self, alone: Communicator, rank: Any, ids: Any) -> None:
        """Segment ids differ between shards, so `ids` stands for the message that holds them."""
        self.alone, self.rank, self.ids = alone, rank, ids

    def agree(self, call: Any, same: Any = None) -> None:
        self.alone.agree(call, same)

    def shift(self, arrays: Sequence[Any], _hops: int) -> PendingTransfer:
        return self.alone.shift(arrays, 0)

    def _with_ids(self, transfer: PendingTransfer) -> PendingTransfer:
        if self.ids is None:
            return transfer
        return lambda work: [self.ids if "int32" in str(x.dtype) else x for x in transfer(work)]


class TorchRank(_ToItself):
    """The product's own calls, on a NCCL group of one."""

    def __init__(self, rank: int, ids: Any = None, size: int = SIZE) -> None:
        join_alone()
        super().__init__(GroupCommunicator(dist.group.WORLD), rank, ids)
        self.pack, self.size = self.alone.pack, size

    def shift_both(self, first: Shift, second: Shift) -> tuple[PendingTransfer, PendingTransfer]:
        return self.alone.shift_both((first[0], 0), (second[0], 0))

    def all_gather(self, piece: Any) -> Any:
        return self.alone.all_to_all(piece.repeat(SIZE, 1))

    def start_both(self, first: Collective, second: Collective) -> Any:
        return [self._with_ids(transfer) for transfer in self.alone.start_both(first, second)]

    def start(self, route: Route, arrays: Sequence[Any]) -> PendingTransfer:
        assert route[:2] == ("all_to_all", SIZE)
        return self._with_ids(self.alone.start(route, arrays))


class JaxRank(_ToItself):
    """Inside a `shard_map` over one device. XLA drops an all-to-all of one rank, but turns a `ppermute` into a copy.

    As on a real mesh, one program serves all ranks and branches on the rank.
    """

    mine, run_mine, together = AxisCommunicator.mine, AxisCommunicator.run_mine, AxisCommunicator.together
    pack, shift_both, loop, has_loops = AxisCommunicator.pack, AxisCommunicator.shift_both, AxisCommunicator.loop, True

    def __init__(self, rank: Any, ids: Any = None) -> None:
        super().__init__(AxisCommunicator(AXIS), rank, ids)

    def all_gather(self, piece: Any) -> Any:
        return self.alone.shift([piece.repeat(SIZE, 0)], 0)(None)[0]

    def start(self, route: Route, arrays: Sequence[Any]) -> PendingTransfer:
        assert route[:2] == ("all_to_all", SIZE)
        transfers = [self.alone.shift([x], 0) for x in arrays]  # an all-to-all does not join its arrays
        return self._with_ids(lambda work: [transfer(work)[0] for transfer in transfers])


def on_one_device(function: Any) -> Any:
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], (AXIS,)), jax.sharding.PartitionSpec()
    return jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
