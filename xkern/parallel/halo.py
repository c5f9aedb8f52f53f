"""The convolution over any number of ranks.

Each piece needs the W - 1 inputs before its first real token, and every rank those up to the last real token of all.
They may lie in several short pieces, or in the state. Each rank fills in those that it holds, and the ranks add them
up.
"""

from xkern.framework import Array
from xkern.linear.conv import convolver, take_rows
from xkern.linear.spec import Convolution, Gradients
from xkern.ops.gradients import completed
from xkern.parallel.communicator import Route
from xkern.parallel.pieces import Op, Pieces

Saved = tuple[Array | None, ...]  # over ranks: this rank's pieces' document numbers and halos, and all pieces' ends


def _numbers(pieces: Pieces, x: Convolution) -> Array | None:
    return pieces.documents(x.segment_ids, x.x).numbers if pieces.has_documents(x.segment_ids) else None


def forward(pieces: Pieces, x: Convolution) -> tuple[Array, Array, Saved]:
    fw, xp, dtype = pieces.fw, pieces.fw.xp, pieces.fw.dtype(x.x)
    if 0 in x.x.shape:
        state = fw.full(x.state_shape, 0, dtype, x.x) if x.initial_state is None else fw.cast(x.initial_state, dtype)
        return fw.full(x.out_shape, 0, dtype, x.x), fw.copy(state), (None,) * 3
    if pieces.comm.size == 1:
        out, last = convolver(fw, x, _numbers(pieces, x), pieces.options).forward()
        return fw.dense(out), fw.dense(last), (None,) * 3

    numbers, _, ends = pieces.documents(x.segment_ids, x.x)
    wanted = 0.0
    for source, (index, holds) in zip((x.x, x.initial_state), _sources(pieces, x, numbers, ends), strict=True):
        if source is not None and source.shape[1]:
            wanted = wanted + xp.where(holds[..., None], fw.cast(take_rows(fw, source, index), "float32"), 0.0)
    by_target = xp.reshape(wanted, (pieces.batch, pieces.count + 1, *x.state_shape[1:]))
    by_rank = xp.stack([by_target[:, n] for rank in range(pieces.comm.size) for n in (*pieces.places(rank), -1)])
    mine = by_rank.reshape((pieces.comm.size, pieces.own + 1, *x.state_shape))[:1]
    if x.weight.shape[1] > 1:
        route = Route("reduce_scatter", pieces.comm.size, overlapped=False)
        (mine,) = pieces.comm.start(route, [by_rank.reshape((pieces.comm.size, *mine.shape[1:]))])(None)
    halos = fw.dense(xp.moveaxis(mine[0, :-1], 0, 1)).reshape((pieces.batch * pieces.own, *x.state_shape[1:]))
    out, _ = convolver(fw, x._replace(x=pieces.split(x.x), initial_state=halos), numbers, pieces.options).forward()
    saved = numbers, None if 0 in halos.shape else fw.copy(halos), ends  # an empty array would crash XLA
    return fw.dense(pieces.join(out)), fw.copy(fw.cast(mine[0, -1], dtype)), saved


def backward(pieces: Pieces, x: Convolution, saved: Saved, grad: Array, state_grad: Array | None) -> Gradients:
    fw, xp = pieces.fw, pieces.fw.xp
    if 0 in x.x.shape:
        return completed(fw, x, {} if state_grad is None else {"initial_state": fw.copy(state_grad)})
    if pieces.comm.size == 1:
        return completed(fw, x, convolver(fw, x, _numbers(pieces, x), pieces.options).backward(grad, state_grad))

    (numbers, halos, ends), zeros = saved, fw.full(x.state_shape, 0, "float32", x.x)
    mine = convolver(fw, x._replace(x=pieces.split(x.x), initial_state=halos), numbers, pieces.options)
    grads = mine.backward(pieces.split(grad), None)
    halo_grads, grads["x"], grads["initial_state"] = grads["initial_state"], fw.dense(pieces.join(grads["x"])), zeros
    if x.weight.shape[1] > 1:
        every, last = pieces.gather(halo_grads, zeros if state_grad is None else fw.cast(state_grad, "float32"))
        rows = xp.moveaxis(xp.concat([every, xp.expand_dims(last, axis=0)]), 0, 1).reshape(
            (pieces.batch, -1, x.x.shape[2])
        )
        for name, (index, holds) in zip(("x", "initial_state"), _sources(pieces, x, numbers, ends), strict=True):
            terms = fw.cast(xp.where(holds[..., None], rows, 0.0), fw.dtype(grads[name]))
            grads[name] = fw.add_rows(grads[name], xp.where(holds, index, 0), terms)
    return completed(fw, x, grads)


def _sources(pieces: Pieces, x: Convolution, numbers: Array, ends: Array) -> tuple[tuple[Array, Array], ...]:
    """For each wanted input, [B, (pieces + 1) * (W - 1)]: its row in this rank's x and whether it is there.

    Then the same for the state, which the first rank stands for.
    """
    fw, xp, reach = pieces.fw, pieces.fw.xp, x.weight.shape[1] - 1
    firsts, last = ends[:, :, 0, 0], xp.max(ends[:, :, 1, 0], axis=1, keepdims=True)
    first = xp.min(xp.where(firsts >= 0, firsts, last + 1), axis=1, keepdims=True)
    stops, documents = xp.concat([firsts, last + 1], axis=1), xp.concat([ends[:, :, 0, 1], ends[:, -1:, 1, 1]], axis=1)
    position = (stops[..., None] + fw.arange(reach, stops)[None, None] - reach).reshape((pieces.batch, -1))
    document = xp.broadcast_to(documents[..., None], (*documents.shape, reach)).reshape(position.shape)
    piece, places = position // pieces.length, pieces.places(pieces.comm.rank)
    row = position % pieces.length + xp.where(piece == places[0], 0, pieces.length)
    holds = ((piece == places[0]) | (piece == places[-1])) & (take_rows(fw, pieces.join(numbers), row) == document)
    slot = position - first + reach
    return (row, holds), (slot, (position < first) & (slot >= 0) & (document == 0) & (pieces.comm.rank == 0))


def _saved(pieces: Pieces, x: Convolution) -> list[tuple[tuple[int, ...], str] | None]:
    if pieces.comm.size == 1 or 0 in x.x.shape:
        return [None] * 3
    batch = pieces.batch * pieces.own
    ends = pieces.batch, pieces.count, 2, 2
    halos = None if 0 in x.state_shape else ((batch, *x.state_shape[1:]), "float32")
    return [((batch, pieces.length), "int32"), halos, (ends, "int32")]


CONVOLUTION = Op("convolution", Convolution, forward, backward, _saved)
