"""One rank's operands, cut into the chunks of a schedule."""

import copy
from collections.abc import Sequence

from xkern.attention.problem import sizes_of
from xkern.attention.spec import Operands
from xkern.framework import Array
from xkern.launch.plan import cdiv
from xkern.parallel import layouts, schedule
from xkern.parallel.call import SHARDED, TRAVELLING, Arrays, AttentionPass
from xkern.parallel.communicator import Communicator

_STAYING = {*SHARDED} - {*TRAVELLING}


class Shards:
    """What both passes need to walk the schedule."""

    def __init__(self, call: AttentionPass, operands: Operands) -> None:
        fw, spec = call.fw, call.spec
        self.call, self.fw, self.comm, self.operands, self.spec = call, fw, call.comm, operands, spec
        self.dtype, self._geometry = fw.dtype(operands.q), _geometry(call, operands)
        self.schedule = plan = schedule.build(self._geometry)
        keys, partial = self._geometry.k_size * call.comm.size + spec.joint_len, plan.partial or call.fp32_keys
        is_beside = call.context.beside_transfers or len(plan.steps) > 1
        context = call.context._replace(partial=partial, beside_transfers=is_beside)
        self.backend = call.selector.select(
            operands, sizes_of(operands.q.shape[0], operands.q.shape[1], keys, plan.bands), context
        )
        self.idle = 0 in operands.q.shape or not plan.bands
        given = operands.given().items()
        self.queries = [{name: self.cut(x, chunk) for name, x in given if name in _STAYING} for chunk in plan.q_chunks]
        self.keys = [{name: self.cut(x, chunk) for name, x in given if name in TRAVELLING} for chunk in plan.k_chunks]
        self._block_mask = None if operands.block_mask is None else self._padded_mask(operands.block_mask)

    def over(self, comm: Communicator) -> "Shards":
        """For one turn of a loop."""
        inside = copy.copy(self)
        inside.comm = comm
        return inside

    def block(self, step: schedule.Step, pairing: schedule.Pairing, keys: Sequence[Arrays]) -> Operands:
        mask, size = self._block_mask, self.spec.block_size
        if mask is not None:
            q_chunk, k_chunk = self.schedule.q_chunks[pairing.q_chunk], self.schedule.k_chunks[pairing.k_chunk]
            for axis, chunk, shifts in ((2, q_chunk, [0] * len(step.shifts)), (3, k_chunk, step.shifts)):
                first = self.comm.mine([chunk.origins[n - x] // size for x in shifts for n in range(self.comm.size)])
                mask = self.fw.narrow(mask, axis, first, cdiv(chunk.size, size))
        sharded = self.queries[pairing.q_chunk] | keys[pairing.k_chunk]
        return Operands(**sharded, block_mask=mask, scale_array=self.operands.scale_array)

    def cut(self, x: Array | None, chunk: schedule.Chunk, axis: int = 1) -> Array:
        return None if x is None else self.fw.narrow(x, axis, chunk.start, chunk.size)

    def _padded_mask(self, mask: Array) -> Array:
        size, text = self.spec.block_size, self.spec.joint_len
        for axis, shard in ((2, self._geometry.q_size), (3, self._geometry.k_size)):
            image_blocks = cdiv(shard * self.comm.size, size)
            mask = layouts.pad_image_blocks(self.fw, mask, axis, image_blocks, cdiv(text, size))
        return mask


def _geometry(call: AttentionPass, operands: Operands) -> schedule.Geometry:
    spec, world_size = call.spec, call.comm.size
    return schedule.Geometry(
        world_size=world_size,
        layout=spec.layout,
        q_size=operands.q.shape[1] - spec.joint_len,
        k_size=(operands.k.shape[1] - spec.joint_len) // (world_size if call.gathered else 1),
        seq_len=spec.seq_len,
        joint_len=spec.joint_len,
        left=spec.left,
        right=spec.reach,
        block_masked=operands.block_mask is not None,
        gathered=call.gathered,
        rolled=call.comm.has_loops,
    )
