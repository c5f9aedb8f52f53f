"""Every attention backend, one to a file."""

from xkern.attention.backends.cudnn import CudnnBackend
from xkern.attention.backends.decode import DecodeBackend
from xkern.attention.backends.flash import FlashBackend
from xkern.attention.backends.gluon import GluonBackend
from xkern.attention.backends.portable import PortableBackend
from xkern.attention.backends.selection import SelectionBackend
from xkern.attention.backends.triton import TritonBackend
from xkern.attention.block import Backend

REGISTRY: dict[str, type[Backend]] = {
    kind.name: kind for kind in (CudnnBackend, FlashBackend, GluonBackend, TritonBackend, PortableBackend)
}
# The first of these that suits a problem takes the place of the backend whose name it has.
VARIANTS = (DecodeBackend, SelectionBackend)
