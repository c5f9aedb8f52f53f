"""What an op's backward pass hands to its front-end."""

from typing import Any

from xkern.framework import Array, Framework
from xkern.validate import FLOATS


def completed(fw: Framework, operands: Any, grads: dict[str, Array]) -> dict[str, Array]:
    """One for each float among the named `operands`, dense and in its type. Those that are missing are zero."""
    given = {name: x for name, x in operands._asdict().items() if x is not None and fw.dtype(x) in FLOATS}
    return {
        name: fw.dense(fw.cast(grads[name], fw.dtype(x))) if name in grads else fw.full(x.shape, 0, fw.dtype(x), x)
        for name, x in given.items()
    }
