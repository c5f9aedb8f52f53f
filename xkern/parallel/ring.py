"""The ring. Every other strategy ends here too, with a ring of fewer ranks or of one."""

from xkern.attention import estimate, local
from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.spec import ROLES, Operands
from xkern.parallel import backward as backward_pass
from xkern.parallel import forward as forward_pass
from xkern.parallel import wire
from xkern.parallel.call import Arrays, Call
from xkern.parallel.exchange import Exchange
from xkern.parallel.shards import Shards


def forward(call: Call, arrays: Arrays) -> Result:
    operands = _operands(call, arrays)
    if _is_one_block(call):
        return local.forward(call.fw, operands, call.spec, call.context)
    shards = Shards(call, operands, backward=False)
    return forward_pass.forward(shards, Exchange(shards, arrays))


def backward(call: Call, arrays: Arrays) -> Gradients:
    operands, result = _operands(call, arrays), ResultAndGrad(*map(arrays.get, ResultAndGrad._fields))
    if _is_one_block(call) and not call.fp32_keys:
        return local.backward(call.fw, operands, call.spec, result, call.context)
    shards = Shards(call, operands, backward=True)
    return backward_pass.backward(shards, Exchange(shards, arrays), result)


def _operands(call: Call, arrays: Arrays) -> Operands:
    """Only Ulysses comes here with a mask to estimate. Its backward pass estimates the same one again."""
    x = Operands(*map(wire.decode(call, arrays, call.fw.dtype(arrays["q"])).get, ROLES))
    if call.spec.sparse_method is None or 0 in (*x.q.shape, *x.k.shape):
        return x
    return x._replace(block_mask=estimate.estimate(call.fw, x.q, x.k, x.q_ids, x.k_ids, estimate.Options.of(call.spec)))


def _is_one_block(call: Call) -> bool:
    return call.comm.size == 1 and call.spec.seq_len is None and not call.spec.joint_len
