import jax
import pytest

from tests import pools
from tests.machine import GPU

pytestmark = pytest.mark.slow


def losses(_rank=0, _size=1, sizes=(1, 1, 1)):
    from examples.train_nnx import train

    with jax.default_matmul_precision("highest"):
        return list(train(12, sizes))


@pytest.fixture(scope="module")
def alone():
    found = losses()
    assert found[-1] < 0.85 * found[0]
    return found


@pytest.mark.cpu
def test_a_mesh_of_data_sequence_and_tensor_gives_the_losses_of_one_device(alone):
    assert losses(sizes=(2, 2, 2)) == pytest.approx(alone, rel=1e-4)


def _ring(_rank, size):
    from examples.train_nnx import train

    global steps
    steps = train(3, (1, size, 1))
    return next(steps)


def _next_step(*_):
    return next(steps)


@pytest.mark.timeout(600)  # JAX takes 100 s to miss a process
def test_two_processes_give_them_too_and_an_error_once_one_has_died(alone):
    pool = pools.Pool("jax", 2)
    try:
        assert pool.run(2, losses, (1, 2, 1)) == [pytest.approx(alone, rel=1e-3 if GPU else 1e-4)] * 2
        assert pool.run(2, _ring) != pool.run(2, _next_step)
        pool.workers[1].kill()
        pool.pipes[0].send((_next_step, ()))
        assert pool.pipes[0].poll(150), "the other process hangs"
        try:
            succeeded, _ = pool.pipes[0].recv()
            assert not succeeded
        except EOFError:  # JAX's coordinator has ended it
            pool.workers[0].join()
            assert pool.workers[0].exitcode != 0
    finally:
        pool.close()
