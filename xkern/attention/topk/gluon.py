"""The launches of top-k attention's Gluon kernels."""

import dataclasses

from xkern.attention.block import Gradients, ResultAndGrad
from xkern.attention.topk.spec import Operands, Options
from xkern.attention.topk.triton import TritonTopk
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output

_FORWARD_REGISTERS, _BACKWARD_REGISTERS = 128, 255


def obstacle(fw: Framework, x: Operands, options: Options) -> str | None:
    if fw.dtype(x.q) != "bfloat16":
        return "it takes bfloat16 only"
    if options.value_size != 512 or x.q.shape[3] not in (512, 576):
        return "it takes heads of 512 or 576, with v=None and value_size=512"
    return None


class GluonTopk(TritonTopk):
    def __init__(self, fw: Framework, x: Operands, options: Options) -> None:
        super().__init__(fw, x, options)
        self.tiles = (tiles.AttentionTile(64, 64, 4, 1),)

    def _readable(self, x: Array) -> Array:
        return self.fw.for_tma(x)

    def _launch_forward(self, plan: Launch) -> list[Array]:
        changes = {"kernel": "attention.hopper.topk.forward.forward", "gluon": True, "registers": _FORWARD_REGISTERS}
        return super()._launch_forward(dataclasses.replace(plan, **changes))  # type: ignore[arg-type]

    def backward(self, result: ResultAndGrad) -> Gradients:
        fw, x, (out, lse, grad, lse_grad) = self.fw, self.x, result
        saved = self._readable(fw.dense(out)), fw.dense(lse), self._readable(fw.dense(grad))
        programs, arguments = self._walk(self.tiles[0], LSE_GRAD=lse_grad is not None)
        outputs = Output(tuple(x.q.shape), "bfloat16"), Output(tuple(x.k.shape), "float32", zeroed=True)
        arguments["wave"], finished = fw.target(x.q).multiprocessors, Output((1,), "int32", zeroed=True)
        plan = Launch(
            "attention.hopper.topk.backward.backward",
            programs,
            arguments,
            (*outputs, finished),
            warps=8,
            gluon=True,
            registers=_BACKWARD_REGISTERS,
        )
        q_grad, sums, _ = fw.launch(plan, (*self.inputs, *saved, None if lse_grad is None else fw.dense(lse_grad)))
        in_order = fw.xp.permute_dims(fw.cast(sums, "bfloat16").reshape((-1, 4, 2, 2)), (0, 2, 1, 3))
        return {"q": q_grad, "k": in_order.reshape(x.k.shape)}
