"""What an op's backward pass hands to its front-end."""

from typing import Any

from xkern.framework import Array, Framework
from xkern.validate import FLOATS


def completed(
    fw: Framework, operands: Any, grads: dict[str, Array], dtypes: dict[str, str] | None = None
) -> dict[str, Array]:
    """A dense one for each of `dtypes`, or else for each float of the named `operands`. Missing ones are zero."""
    if dtypes is None:
        given = {name: fw.dtype(x) for name, x in operands._asdict().items() if x is not None}
        dtypes = {name: dtype for name, dtype in given.items() if dtype in FLOATS}
    complete = {}
    for name, dtype in dtypes.items():
        x = getattr(operands, name)
        complete[name] = fw.dense(fw.cast(grads[name], dtype)) if name in grads else fw.full(x.shape, 0, dtype, x)
    return complete
