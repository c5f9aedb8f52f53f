"""Narrows a Gluon kernel's products in its PTX. Hopper takes any multiple of 8 columns, and Gluon powers of two."""

import re

# The left operand is in registers, and the right one is transposed, so the columns are a head's channels.
_PRODUCT = re.compile(
    r"(?P<start>wgmma\.mma_async\.sync\.aligned\.m64n)\d+(?P<types>k16\S*) \{(?P<sums>[^}]*)\}"
    r"(?P<rest>, \{[^}]*\}, [^;]*, 1;)"
)


def narrowed(ptx: str, channels: int) -> str:
    """Each product that sums rows of a head skips all but the first `channels`. The other sums keep their values."""

    def rewrite(product: re.Match[str]) -> str:
        sums = product["sums"].split(",")[: channels // 2]  # a thread holds four of each 8 columns, in their order
        return f"{product['start']}{2 * len(sums)}{product['types']} {{{','.join(sums)}}}{product['rest']}"

    return _PRODUCT.sub(rewrite, ptx)
