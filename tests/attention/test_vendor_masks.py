"""A vendor kernel gets a block only if the mask that it would really apply is the block's own."""

import itertools

import numpy as np
import pytest

from tests.attention.problems import obstacle
from xkern.attention.backends import vendor
from xkern.attention.block import Band


def flash_mask(rows, columns, window):
    """As FlashAttention-2 rewrites its window arguments."""
    left, right = (-1 if side >= columns else side for side in window)
    i, j = np.indices((rows, columns))
    if left < 0 and right < 0:
        return np.ones((rows, columns), bool)
    left, right = (columns if side < 0 else side for side in (left, right))
    return (i + columns - rows - left <= j) & (j <= i + columns - rows + right)


def cudnn_mask(rows, columns, window):
    """It is told only whether to be causal, and aligns that mask top left."""
    return np.tri(rows, columns, dtype=bool) | (window != (-1, 0))


def serves(name, band):
    return obstacle(name, band) is None


@pytest.mark.parametrize(("name", "applied_mask"), [("flash", flash_mask), ("cudnn", cudnn_mask)])
def test_every_small_band_is_masked_exactly_or_refused(name, applied_mask):
    for rows, columns in itertools.product(range(1, 8), repeat=2):
        i, j = np.indices((rows, columns))
        for low, high in itertools.combinations_with_replacement(range(1 - rows, columns), 2):
            if serves(name, band := Band(rows, columns, low, high)):
                kept_rows, kept_columns, window = vendor.crop(band)
                applied = np.zeros((rows, columns), bool)
                applied[np.ix_(kept_rows, kept_columns)] = applied_mask(len(kept_rows), len(kept_columns), window)
                assert np.array_equal(applied, (low <= j - i) & (j - i <= high)), band


def test_the_usual_bands_are_served():
    assert all(serves(name, Band(6, 6, -5, high)) for name in ("flash", "cudnn") for high in (0, 5))
    assert all(serves("flash", Band(6, 6, low, high)) for low in range(-5, 6) for high in range(low, 6))
