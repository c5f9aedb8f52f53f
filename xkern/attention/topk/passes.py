"""Chooses the backend for top-k attention and the indexer, and does what no backend needs to."""

from xkern.attention import sinks
from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.topk import gluon, portable, triton
from xkern.attention.topk.spec import Indexer, Operands, Options
from xkern.backends import choose, choose_with_gluon
from xkern.framework import Array, Framework
from xkern.ops.gradients import completed

_KINDS: dict[str, type[triton.TritonTopk | portable.PortableTopk]] = {
    "gluon": gluon.GluonTopk,
    "triton": triton.TritonTopk,
    "portable": portable.PortableTopk,
}
_IN_ANY_ORDER = "deterministic algorithms are on, and it sums the keys' gradients in any order"


def _is_empty(x: Operands) -> bool:
    return 0 in (*x.q.shape, x.k.shape[1], x.indices.shape[2])


def _obstacle(fw: Framework, x: Operands, options: Options) -> str | None:
    is_large = fw.dtype(x.q) == "float32" and max(x.q.shape[3], x.v_dim(options)) > 256
    return "in fp32, heads over 256 fit only Hopper" if is_large and fw.target(x.q).arch not in (0, 90) else None


def _choose(fw: Framework, x: Operands, options: Options, obstacle: str | None) -> tuple[str, str]:
    """The backend, and that of the sinks."""
    backend = choose_with_gluon(options.backend, fw.target(x.q), gluon.obstacle(fw, x, options), obstacle)
    return backend, "triton" if backend == "gluon" else backend


def forward(fw: Framework, x: Operands, options: Options) -> Result:
    (backend, helper), dtype = _choose(fw, x, options, _obstacle(fw, x, options)), fw.dtype(x.q)
    before_sinks = dtype if x.sinks is None else "float32"
    if _is_empty(x):
        result = Result.empty(fw, x.q, x.v_dim(options), before_sinks)
    else:
        result = _KINDS[backend](fw, x, options).forward(before_sinks)
    return sinks.forward(fw, result, x.sinks, dtype, helper)


def backward(fw: Framework, x: Operands, options: Options, result: ResultAndGrad) -> Gradients:
    """Of each float operand that is given, in their order and their dtypes."""
    obstacle = _IN_ANY_ORDER if fw.wants_determinism() else _obstacle(fw, x, options)
    backend, helper = _choose(fw, x, options, obstacle)
    result, grads = sinks.backward(fw, result, x.sinks, helper)
    if not _is_empty(x):
        grads |= _KINDS[backend](fw, x, options).backward(result)
    return completed(fw, x, grads)


def select(fw: Framework, x: Indexer, top_k: int, backend: str | None) -> Array:
    run, keys = triton.select if choose(backend, fw.target(x.q)) == "triton" else portable.select, x.k.shape[1]
    if 0 in (*x.q.shape, keys):
        return fw.full((*x.q.shape[:2], top_k), -1, "int32", x.q)
    first, last = (fw.cast(fw.xp.clip(y, 0, keys), "int32") for y in (x.first, x.last))
    return run(fw, x._replace(first=first, last=last), top_k)
