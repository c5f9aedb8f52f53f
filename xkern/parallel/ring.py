"""The ring. Every other strategy ends here too, with a ring of fewer ranks or of one."""

from typing import Any

from xkern.attention import estimate, local
from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.spec import ROLES, Operands
from xkern.parallel import backward as backward_pass
from xkern.parallel import forward as forward_pass
from xkern.parallel import wire
from xkern.parallel.call import Arrays, AttentionPass
from xkern.parallel.exchange import Exchange
from xkern.parallel.shards import Shards


class Ring:
    """Like every strategy, it serves one pass over arrays of one layout."""

    def __init__(self, call: AttentionPass, _arrays: Arrays | None = None) -> None:
        self.call = call
        is_whole = call.comm.size == 1 and call.spec.seq_len is None and not call.spec.joint_len
        self._is_one_block = is_whole and not call.fp32_keys
        self._block: Any = None  # planned when its arrays first come, since another strategy may have to make them

    def forward(self, arrays: Arrays) -> Result:
        call, operands = self.call, _operands(self.call, arrays)
        if self._is_one_block:
            self._block = self._block or local.plan_forward(call.selector, operands, call.spec, call.context)
            return self._block(operands)
        shards = Shards(call, operands)
        return forward_pass.forward(shards, Exchange(shards, arrays))

    def backward(self, arrays: Arrays) -> Gradients:
        call, operands = self.call, _operands(self.call, arrays)
        result = ResultAndGrad(*map(arrays.get, ResultAndGrad._fields))
        if self._is_one_block:
            self._block = self._block or local.plan_backward(call.selector, operands, call.spec, call.context)
            return self._block(operands, result)
        shards = Shards(call, operands)
        return backward_pass.backward(shards, Exchange(shards, arrays), result)


def _operands(call: AttentionPass, arrays: Arrays) -> Operands:
    """Only Ulysses comes here with a mask to estimate. Its backward pass estimates the same one again."""
    x = Operands(*map(wire.decode(call, arrays, call.selector.dtype).get, ROLES))
    if call.spec.sparse_method is None or 0 in (*x.q.shape, *x.k.shape):
        return x
    return x._replace(block_mask=estimate.estimate(call.fw, x.q, x.k, x.q_ids, x.k_ids, estimate.Options.of(call.spec)))
