"""Turns another library's mask into `attention`'s keywords."""

from xkern.framework import Array, Framework


def keywords_for(fw: Framework, mask: Array | None, q: Array, k: Array) -> dict[str, Array]:
    """A bool mask says what is visible, and any other is added. One of keys alone becomes ids, which are faster."""
    if mask is None:
        return {}
    if fw.dtype(mask) != "bool":
        return {"bias": mask}
    if mask.ndim == 4 and tuple(mask.shape[1:]) == (1, 1, k.shape[1]) and mask.shape[0] in (1, k.shape[0]):
        return {"segment_ids": ids_of_keys(fw, fw.xp.broadcast_to(mask[:, 0, 0], k.shape[:2]), q)}
    return {"mask": mask}


def ids_of_keys(fw: Framework, is_real: Array, q: Array) -> tuple[Array, Array]:
    """Every query sees the keys that are real."""
    return fw.full(q.shape[:2], 0, "int32", q), fw.cast(is_real, "int32") - 1
