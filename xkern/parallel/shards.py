"""One rank's operands, cut into the chunks of a schedule."""

from collections.abc import Collection, Sequence

from xkern.attention.block import Problem
from xkern.attention.select import select
from xkern.attention.spec import ROLES, Operands, Spec
from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv
from xkern.parallel import layouts, schedule
from xkern.parallel.communicator import Communicator
from xkern.parallel.exchange import Arrays


class Shards:
    """What both passes need to walk the schedule."""

    def __init__(
        self,
        fw: Framework,
        comm: Communicator,
        operands: Operands,
        spec: Spec,
        backward: bool,
        unwanted: Collection[str] = (),
    ) -> None:
        self.fw, self.comm, self.operands, self.spec = fw, comm, operands, spec
        self.dtype = fw.dtype(operands.q)
        self.schedule = plan = schedule.build(_geometry(operands, spec, comm.size))
        keys = (operands.k.shape[1] - spec.joint_len) * comm.size + spec.joint_len
        target, travels = fw.target(operands.q), len(plan.steps) > 1
        problem = Problem(operands, spec, self.dtype, target, plan.bands, keys, plan.partial, backward, travels)
        self.backend = select(fw, problem, unwanted)
        self.idle = 0 in operands.q.shape or not plan.bands
        self.queries = [self._cut_all(chunk, travelling=False) for chunk in plan.q_chunks]
        self.keys = [self._cut_all(chunk, travelling=True) for chunk in plan.k_chunks]
        self._block_mask = None if operands.block_mask is None else self._padded_mask(operands.block_mask)

    def block(self, step: schedule.Step, pairing: schedule.Pairing, keys: Sequence[Arrays]) -> Operands:
        mask, size = self._block_mask, self.spec.block_size
        if mask is not None:
            q_chunk, k_chunk = self.schedule.q_chunks[pairing.q_chunk], self.schedule.k_chunks[pairing.k_chunk]
            for axis, chunk, shift in ((2, q_chunk, 0), (3, k_chunk, step.shift)):
                first = self.comm.mine([chunk.origins[rank - shift] // size for rank in range(self.comm.size)])
                mask = self.fw.narrow(mask, axis, first, cdiv(chunk.size, size))
        return self.operands._replace(**self.queries[pairing.q_chunk], **keys[pairing.k_chunk], block_mask=mask)

    def cut(self, x: Array | None, chunk: schedule.Chunk, axis: int = 1) -> Array:
        return None if x is None else self.fw.narrow(x, axis, chunk.start, chunk.size)

    def join(self, pieces: Sequence[Array], axis: int) -> Array:
        return self.fw.dense(pieces[0] if len(pieces) == 1 else self.fw.xp.concat(list(pieces), axis=axis))

    def _cut_all(self, chunk: schedule.Chunk, travelling: bool) -> Arrays:
        given = self.operands.given().items()
        return {
            name: self.cut(x, chunk)
            for name, x in given
            if ROLES[name].is_sharded and ROLES[name].travels == travelling
        }

    def _padded_mask(self, mask: Array) -> Array:
        size, text = self.spec.block_size, self.spec.joint_len
        for axis, x in ((2, self.operands.q), (3, self.operands.k)):
            image_blocks = cdiv((x.shape[1] - text) * self.comm.size, size)
            mask = layouts.pad_image_blocks(self.fw, mask, axis, image_blocks, cdiv(text, size))
        return mask


def _geometry(operands: Operands, spec: Spec, world_size: int) -> schedule.Geometry:
    return schedule.Geometry(
        world_size=world_size,
        layout=spec.layout,
        q_size=operands.q.shape[1] - spec.joint_len,
        k_size=operands.k.shape[1] - spec.joint_len,
        seq_len=spec.seq_len,
        joint_len=spec.joint_len,
        left=spec.left,
        right=spec.reach,
        block_masked=operands.block_mask is not None,
    )
