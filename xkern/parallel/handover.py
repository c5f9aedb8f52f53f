"""The recurrences over any number of ranks, which hand their states on exactly.

A piece of a sequence is affine in its first state: `last = M first + E`. The ranks gather every piece's M and E, and
fold them in order. Gradients go the other way, through the transpose of M. Without the delta rule, M is one number.
"""

from xkern.backends import choose_with_gluon
from xkern.framework import Array
from xkern.linear import gluon
from xkern.linear.portable import PortableScan
from xkern.linear.spec import Gradients, Recurrence
from xkern.linear.triton import TritonScan
from xkern.ops.gradients import completed
from xkern.parallel.pieces import Op, Pieces

Saved = tuple[Array | None, ...]  # over ranks: this rank's pieces' marks, first states and M
_KINDS: dict[str, type[PortableScan | TritonScan]] = {
    "gluon": gluon.GluonScan,
    "triton": TritonScan,
    "portable": PortableScan,
}


def _is_empty(x: Recurrence) -> bool:
    return 0 in x.v.shape


def _backend(pieces: Pieces, x: Recurrence) -> str:
    return choose_with_gluon(pieces.options.backend, pieces.fw.target(x.q), gluon.obstacle(pieces.fw, x))


def _scan(pieces: Pieces, x: Recurrence, marks: Array | None) -> PortableScan | TritonScan:
    kind = _KINDS[_backend(pieces, x)]
    return kind(pieces.fw, Recurrence(*map(pieces.split, x[:5]), None, None), marks, pieces.options)  # type: ignore[call-arg]


def _marks(pieces: Pieces, x: Recurrence) -> Array | None:
    return pieces.documents(x.segment_ids, x.q).marks if pieces.has_documents(x.segment_ids) else None


def forward(pieces: Pieces, x: Recurrence) -> tuple[Array, Array, Saved]:
    fw, first = pieces.fw, x.initial_state
    if _is_empty(x):
        state = fw.full(x.state_shape, 0, "float32", x.v) if first is None else fw.copy(first)
        return fw.full(x.out_shape, 0, fw.dtype(x.v), x.v), state, (None,) * 3
    if pieces.comm.size == 1:
        if pieces.length == 1 and _backend(pieces, x) != "portable":
            return *TritonScan(fw, x, _marks(pieces, x), pieces.options).step(first), (None,) * 3
        out, last = _scan(pieces, x, _marks(pieces, x)).forward(first)
        return fw.dense(out), fw.dense(last), (None,) * 3

    scan = _scan(pieces, x, marks := _marks(pieces, x))
    own, term = scan.affine()
    last, firsts = scan.fold(*_gathered(pieces, own, term, None)[:2], first)
    mine = pieces.mine(firsts)
    return fw.dense(pieces.join(scan.forward(mine)[0])), fw.dense(last), (marks, mine, fw.dense(own))


def backward(pieces: Pieces, x: Recurrence, saved: Saved, grad: Array, state_grad: Array | None) -> Gradients:
    fw = pieces.fw
    if _is_empty(x):
        return completed(fw, x, {} if state_grad is None else {"initial_state": fw.copy(state_grad)})
    if pieces.comm.size == 1:
        return completed(fw, x, _scan(pieces, x, _marks(pieces, x)).backward(x.initial_state, grad, state_grad))

    (marks, firsts, own), grad = saved, fw.dense(pieces.split(grad))
    if state_grad is None and pieces.options.return_state:  # another rank may have one
        state_grad = fw.full(x.state_shape, 0, "float32", x.v)
    scan, my_share = _scan(pieces, x, marks), state_grad if pieces.options.return_state else None
    first, lasts = scan.fold(*_gathered(pieces, own, scan.first_state_grad(grad), my_share), backwards=True)
    by_piece = scan.backward(firsts, grad, pieces.mine(lasts))
    grads = {name: pieces.join(y) for name, y in by_piece.items() if y is not None and name != "initial_state"}
    return completed(fw, x, grads | {"initial_state": first * (pieces.comm.rank == 0)})


def _gathered(pieces: Pieces, factor: Array, term: Array, extra: Array | None) -> tuple[Array, Array, Array | None]:
    """In one message."""
    flat = [y.reshape((*y.shape[:2], -1)) for y in (factor, term)]
    every, total = pieces.gather(pieces.fw.xp.concat(flat, axis=2), extra)
    size, leading = flat[0].shape[2], every.shape[:3]
    return (
        every[..., :size].reshape((*leading, *factor.shape[2:])),
        every[..., size:].reshape((*leading, *term.shape[2:])),
        total,
    )


def _saved(pieces: Pieces, x: Recurrence) -> list[tuple[tuple[int, ...], str] | None]:
    if pieces.comm.size == 1 or _is_empty(x):
        return [None] * 3
    batch, (_, heads, dim, v_dim) = pieces.batch * pieces.own, x.state_shape
    marks = ((batch, pieces.length), "int32") if pieces.has_documents(x.segment_ids) else None
    size = 1 if x.beta is None else dim
    return [marks, ((batch, heads, dim, v_dim), "float32"), ((batch, heads, size, size), "float32")]


RECURRENCE = Op("recurrence", Recurrence, forward, backward, _saved)
