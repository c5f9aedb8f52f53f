import re

import pytest

from tests.commands import python, torchrun
from tests.machine import GPU


def losses(output):
    return [float(x) for x in re.findall(r"step \d+: loss (\S+)", output)]


@pytest.mark.slow
def test_finetune():
    first, *_, last = losses(torchrun("-m", "examples.finetune", "--tiny", "--tokens=255", "--steps=5"))
    assert last < 0.8 * first


@pytest.mark.cpu
@pytest.mark.slow
def test_trainer(tmp_path):
    output = torchrun("-m", "examples.trainer", "--tokens=33", "--steps=2", "--output", tmp_path)
    assert [1 < float(x) < 7 for x in re.findall(r"'loss': '?([\d.]+)", output)] == [True] * 2


@pytest.mark.cpu
@pytest.mark.slow
def test_long_context():
    output = torchrun("-m", "examples.long_context", "--tokens=40", "--steps=2", "--mlp-tile=8")
    assert [1 < x < 7 for x in losses(output)] == [True] * 2


@pytest.mark.cpu
@pytest.mark.slow
def test_generate():
    output = torchrun("-m", "examples.generate", "--tokens=400", "--new-tokens=6", "--threshold=0.9")
    assert "7391" in output and 0.5 < float(re.search(r"density ([\d.]+)", output)[1]) < 1


@pytest.mark.slow
def test_diffusion():
    assert 0 < float(re.search(r"difference (\S+)", torchrun("-m", "examples.diffusion"))[1]) < (0.03 if GPU else 1e-4)


@pytest.mark.cpu
@pytest.mark.slow
def test_train_flax():
    first, *_, last = losses(python("-m", "examples.train_flax", JAX_NUM_CPU_DEVICES="2"))
    assert last < 0.8 * first


def _train_flax(*_):
    from examples.train_flax import train

    return list(train(20))


@pytest.mark.gpu
def test_train_flax_on_two_processes(jax_ranks):
    ours, theirs = jax_ranks.run(2, _train_flax)
    assert ours == theirs and ours[-1] < 0.8 * ours[0]


@pytest.mark.slow
def test_same_weights():
    differences = re.findall(r"difference (\S+)", torchrun("-m", "examples.same_weights", JAX_NUM_CPU_DEVICES="2"))
    assert len(differences) == 6 and max(map(float, differences)) < 1e-5


@pytest.mark.cpu
@pytest.mark.slow
def test_sparse_prefill(tmp_path):
    output = python(
        "-m", "examples.sparse_prefill", "--tokens=320", "--thresholds", 1, 0.5, "--plot", tmp_path / "map.png"
    )
    (full, change), (sparse, _) = re.findall(r"\| [\d.]+ \| ([\d.]+) \| [\d.]+ \| (\S+)% \|", output)
    assert float(full) == 1 and float(change) == 0 and float(sparse) < 0.9 and (tmp_path / "map.png").exists()
