"""Triton's interpreter spends a third of its time describing the same few types again. This remembers them."""

import triton.language as tl
from triton.runtime import interpreter


def _reusing_attributes(construct, key):
    known = {}

    def __init__(self, *arguments, **keywords):
        if (described := key(*arguments, **keywords)) in known:
            vars(self).update(known[described])
        else:
            construct(self, *arguments, **keywords)
            known[described] = dict(vars(self))

    return __init__


def install():
    def block_key(element_ty, shape):
        return str(element_ty), *(getattr(size, "value", size) for size in shape)

    describe = _reusing_attributes(tl.tensor.__init__, lambda _handle, kind: str(kind))
    find_dtype, dtypes = interpreter._get_np_dtype, {}

    def new_tensor(self, handle, type):
        describe(self, None, type)
        self.handle = handle

    def numpy_dtype(kind):
        if (name := str(kind)) not in dtypes:
            dtypes[name] = find_dtype(kind)
        return dtypes[name]

    tl.block_type.__init__ = _reusing_attributes(tl.block_type.__init__, block_key)
    tl.tensor.__init__, interpreter._get_np_dtype = new_tensor, numpy_dtype
