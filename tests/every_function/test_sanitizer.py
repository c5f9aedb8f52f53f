"""No kernel reads or writes outside its arrays."""

import shutil

import pytest

from tests.commands import python


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_compute_sanitizer_finds_nothing():
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        pytest.skip("compute-sanitizer is not on the PATH")
    output = python(
        "-m",
        "tests.ragged_calls",
        seconds=580,
        launcher=[sanitizer, "--error-exitcode=1"],
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )
    assert "finished" in output and "ERROR SUMMARY: 0 errors" in output
