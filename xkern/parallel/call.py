"""What every strategy is given."""

from typing import NamedTuple

from xkern.attention.problem import Context
from xkern.attention.select import Selector
from xkern.attention.spec import ROLES, Role, Spec
from xkern.framework import Array, Framework
from xkern.parallel.communicator import Communicator

# By name: the operands with k and v as they travel, and in the backward pass the fields of a `ResultAndGrad`.
Arrays = dict[str, Array]

_BY_HEAD = Role(("batch", "heads", "queries"))
EVERY_ROLE = ROLES | {"k_scales": ROLES["k"], "v_scales": ROLES["v"]}
EVERY_ROLE |= {"out": ROLES["q"], "grad": ROLES["q"], "lse": _BY_HEAD, "lse_grad": _BY_HEAD}
SHARDED = [name for name, role in EVERY_ROLE.items() if role.is_sharded]
TRAVELLING = [name for name, role in EVERY_ROLE.items() if role.travels]  # in one order on all ranks


class AttentionPass(NamedTuple):
    """One pass on one rank. A strategy hands its heads on to the ring with a pass of its own making."""

    selector: Selector
    comm: Communicator
    spec: Spec
    dims: tuple[int, int]  # the head sizes of k and v, which the wire may pad
    context: Context = Context()
    wants_lse: bool = True
    gathered: bool = False  # whether this rank has every rank's keys
    fp32_keys: bool = False  # whether the keys' gradients are terms of a sum, and so stay in fp32

    @property
    def fw(self) -> Framework:
        return self.selector.fw

    def gradient_dtypes(self, arrays: Arrays) -> dict[str, str]:
        """k and v may be bytes for the wire, so theirs are q's."""
        return {name: self.fw.dtype(arrays["q" if name in ("k", "v") else name]) for name in ROLES if name in arrays}
