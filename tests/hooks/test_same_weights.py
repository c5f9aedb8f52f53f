"""Ranks whose weights differ would attend to each other's keys and give a number that no model gives."""

import functools

import pytest
import torch

from tests import pools, tiny_diffusers
from tests.hooks.common import build, enable, tokens


def enabled(size):
    model = enable(build(), size)
    return model, lambda model: model(tokens(), labels=tokens()).loss


def with_lora(size):
    import peft

    model, loss = enabled(size)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)), loss


def diffusion(size, frozen=False):
    model, inputs = tiny_diffusers.build("WanTransformer3DModel")
    model.proj_out.requires_grad_(not frozen)
    return enable(model, size), lambda model: model(**inputs).sample.square().mean()


SETUPS = [enabled, with_lora, diffusion, functools.partial(diffusion, frozen=True)]


def _with_a_seed_for_each_rank(rank, size, setup):
    model, loss = setup(size)
    torch.manual_seed(rank)
    with torch.no_grad():
        for x in model.parameters():
            x.normal_()
        with pytest.raises(ValueError, match="ranks 0 and 1 have different weights;"):
            loss(model)
    return True


@pytest.mark.parametrize("setup", [enabled, diffusion])
def test_a_seed_for_each_rank_is_refused(torch_ranks, setup):
    assert all(torch_ranks.run(2, _with_a_seed_for_each_rank, setup))


def _with_a_new_head(rank, size):
    model = enable(build(head="AutoModelForSequenceClassification", pad_token_id=0), size)
    torch.manual_seed(rank)
    model.score.reset_parameters()
    with pytest.raises(ValueError, match="ranks 0 and 1 have different weights;"):
        model(tokens())
    return True


def test_a_head_that_each_rank_drew_is_refused(torch_ranks):
    assert all(torch_ranks.run(2, _with_a_new_head))


def _train(_rank, size, setup):
    def steps(wrapper):
        model, loss = setup(size)
        model, optimizer = wrapper(model), torch.optim.AdamW(model.parameters(), 1e-5)
        for _ in range(2):
            (found := loss(model)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return found.isfinite().item()

    with pytest.raises(ValueError, match=r"different weights;.*DDP or FSDP"):
        steps(lambda model: model)
    return steps(functools.partial(torch.nn.parallel.DistributedDataParallel, process_group=pools.GROUPS[size]))


@pytest.mark.parametrize("setup", SETUPS)
def test_one_step_on_gradients_that_nobody_averaged_is_refused(torch_ranks, setup):
    assert all(torch_ranks.run(2, _train, setup))
