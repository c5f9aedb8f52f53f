from tests.machine import GPU, HOPPER  # isort: skip

import gc
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import fronts, pools
from tests.attention_cases import GLUON
from torch_api._runtime.binding import forget_all

settings.register_profile(
    "quick",
    max_examples=4 if GPU else 12,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# Hypothesis would mix in the literals of the modules imported so far, so examples would follow the order of the tests.
mock.patch("hypothesis.internal.conjecture.providers.is_local_module_file", lambda _: False).start()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if GPU:  # or the last slow test would run with all other cores idle
        items.sort(key=lambda item: not item.get_closest_marker("slow"))
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("hopper") and not HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
        if item.get_closest_marker("cpu") and GPU:
            item.add_marker(pytest.mark.skip(reason="runs where there is no GPU"))
        if GPU and {"ranked", "torch_ranks", "jax_ranks"} & set(item.fixturenames):
            # Each test process starts its own ranks, so only a few should get such tests.
            kind = "jax" if "jax" in item.name or "jax_ranks" in item.fixturenames else "torch"
            item.add_marker(
                pytest.mark.xdist_group(f"{kind}-{zlib.crc32(item.name.encode()) % (4 if kind == 'torch' else 3)}")
            )


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise walk all the frameworks' modules


@pytest.fixture(scope="session", autouse=True)
def poisoned_outputs():
    fronts.poison_outputs()
    yield
    pools.close_all()


@pytest.fixture(autouse=True)
def unbound():
    """A test may replace what an earlier one's calls were bound to."""
    forget_all()


@pytest.fixture(autouse=True)
def memory_given_back():
    """The test processes and their ranks share one GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["torch", "jax"], scope="session")
def front(request):
    return fronts.FRONTS[request.param]


@pytest.fixture
def ranked(front):
    """A front whose `on_ranks` the test calls."""
    return front


@pytest.fixture(params=["triton", "portable"], scope="session")
def backend(request):
    return request.param


@pytest.fixture(params=["triton", GLUON], scope="session")
def kernel(request):
    """The attention backends that are xkern's own kernels."""
    return request.param


@pytest.fixture(params=["triton", "portable", GLUON], scope="session")
def attender(request):
    """The attention backends that take every option."""
    return request.param


@pytest.fixture
def torch_ranks():
    return pools.shared("torch")


@pytest.fixture
def jax_ranks():
    return pools.shared("jax")
