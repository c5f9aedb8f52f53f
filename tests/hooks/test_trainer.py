"""After `enable_trainer`, a run is the one without xkern that has a process in the place of each group."""

import json

import pytest

import xkern.torch as xk
from tests import tiny_models
from tests.commands import torchrun
from tests.machine import GPU


def results(folder, ranks, group_size, *runs):
    """One for each rank."""
    folder.mkdir()
    torchrun("-m", "tests.hooks.trainer_runs", folder, group_size, *runs, ranks=ranks)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def assert_follows(ours, stock, tolerance):
    assert len(ours["logs"]) == len(stock["logs"]) > 6 and ours["flos"] == pytest.approx(stock["flos"])
    for mine, theirs in zip(ours["logs"], stock["logs"], strict=True):
        assert mine == pytest.approx(theirs, rel=tolerance)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("groups", [2, pytest.param(1, marks=pytest.mark.sweep)])
def test_training_evaluating_and_resuming(tmp_path, groups):
    runs = "plain", "resumed", "streamed", "experts", "local_counts", "own_loss", "z_loss", "objects"
    runs += (with_trl := () if GPU else ("sft", "dpo"))
    stock, *_ = results(tmp_path / "stock", groups, 0, *runs)
    for ours in results(tmp_path / "ours", 2 * groups, 2, *runs):
        for run in runs:
            assert_follows(ours[run], stock[run], 1e-4)
        for run in with_trl:
            assert ours[run]["enabled"] and stock[run]["whole"] and not ours[run]["whole"], ours[run]["whole"]


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.timeout(900)
def test_smollm_follows_the_stock_loss_curve_and_then_generates_the_same_tokens(tmp_path):
    (stock,) = results(tmp_path / "stock", 1, 0, "smollm")
    for ours in results(tmp_path / "ours", 2, 2, "smollm"):
        assert_follows(ours["smollm"], stock["smollm"], 0.05 if GPU else 1e-3)
        assert GPU or ours["smollm"]["tokens"] == stock["smollm"]["tokens"]


def test_what_it_cannot_honour_raises(tmp_path):
    import transformers

    sp, arguments = xk.SequenceParallel(), transformers.TrainingArguments(tmp_path, use_cpu=not GPU)
    with pytest.raises(TypeError, match=r"a transformers\.Trainer"):
        sp.enable_trainer(object())
    with pytest.raises(NotImplementedError, match="model_init"):
        sp.enable_trainer(transformers.Trainer(None, arguments, model_init=lambda: tiny_models.build("llama", "sdpa")))
    online = transformers.Trainer(tiny_models.build("llama", "sdpa"), arguments)
    online.num_generations = 4
    with pytest.raises(NotImplementedError, match="GRPO"):
        sp.enable_trainer(online)
