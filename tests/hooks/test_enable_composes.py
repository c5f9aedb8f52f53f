"""An enabled model under the wrappers that training puts around it."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools
from tests.hooks.test_enable import assert_stock, build, packed, padded
from tests.hooks.test_models import BALANCED, tokens
from tests.machine import DEVICE
from tests.sweep_models import errors, loss_and_gradients


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def reentrant(model):
    return checkpointed(model, reentrant=True)


def wrapped_layers(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    apply_activation_checkpointing(model, check_fn=lambda x: type(x).__name__.endswith("DecoderLayer"))
    return model


def _recomputed(_rank, size, wrapper):
    class TwoCalls(torch.nn.Module):
        """The second has another length, and comes before the first is recomputed."""

        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **batch):
            outputs = self.model(**batch)
            outputs.loss = outputs.loss + self.model(**packed(tokens(2, 30))).loss
            return outputs

    model, batch = build("mistral").train(), padded(tokens()) | {"use_cache": False}
    stock = loss_and_gradients(TwoCalls(model), batch)
    return assert_stock(model, batch, size, lambda x: TwoCalls(wrapper(x)), stock)


@pytest.mark.parametrize("wrapper", [checkpointed, reentrant, wrapped_layers])
def test_checkpointing(torch_ranks, wrapper):
    assert all(torch_ranks.run(2, _recomputed, wrapper))


def _lora(_rank, size, enable_first):
    import peft

    def adapted(model):
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        config.modules_to_save = ["lm_head"]
        torch.manual_seed(0)
        return checkpointed(peft.get_peft_model(model, config)).train()

    batch = padded(tokens())
    stock = loss_and_gradients(adapted(build()), batch)
    return assert_stock(
        *((build(), batch, size, adapted) if enable_first else (adapted(build()), batch, size, None)), stock
    )


@pytest.mark.parametrize("enable_first", [False, True])
def test_lora(torch_ranks, enable_first):
    assert all(torch_ranks.run(2, _lora, enable_first))


def _autocast(_rank, size):
    model, batch = build().train(), padded(tokens())
    exact = loss_and_gradients(model, batch)
    with torch.autocast(DEVICE, torch.bfloat16):
        stock = loss_and_gradients(copy.deepcopy(model), batch)
        loss, gradients = loss_and_gradients(xk.SequenceParallel(pools.GROUPS[size]).enable(model), batch)
    dist.all_reduce(gradients, group=pools.GROUPS[size])
    return errors([gradients / size], exact[1:])[0] / errors(stock[1:], exact[1:])[0], float(loss / exact[0])


def test_autocast_is_as_near_to_fp32_as_the_stock_model(torch_ranks):
    for ratio, loss in torch_ranks.run(2, _autocast):
        assert 0.5 < ratio < 1.5 and loss == pytest.approx(1, abs=0.01)


def _on_a_mesh(_rank, _size, wrapper, quantized):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "sequence"))
    model, batches = build("mixtral", **BALANCED).train(), [padded(tokens(seed)) for seed in (1, 2)]
    stock = [loss_and_gradients(model, batch) for batch in batches]
    model.zero_grad()
    checkpointed(xk.SequenceParallel(mesh["sequence"]).enable(model))
    calls = []
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(None))
    if wrapper == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh(DEVICE, (4,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    if quantized:
        (xk.enable_quantized_fsdp if wrapper == "fsdp" else xk.enable_quantized_ddp)(model, "int8")
    mine = mesh["data"].get_local_rank()
    for _ in range(2):
        model.zero_grad()
        calls.clear()
        (loss := model(**batches[mine]).loss).backward()
    assert len(calls) == 2, "the layer was not recomputed"
    gradients = torch.cat(
        [(x.grad.full_tensor() if wrapper == "fsdp" else x.grad).flatten() for x in model.parameters()]
    )
    return errors((loss.detach(), gradients), (stock[mine][0], (stock[0][1] + stock[1][1]) / 2))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_over_all_ranks_needs_no_factor(torch_ranks, wrapper, quantized):
    for loss, gradients in torch_ranks.run(4, _on_a_mesh, wrapper, quantized):
        assert loss < 1e-5 and (1e-4 < gradients < 0.02 if quantized else gradients < 1e-4)


def _hooked_when_sharded(rank, size):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    sp, model, ids = xk.SequenceParallel(pools.GROUPS[size]), build(), tokens()
    stock = model(ids).logits.detach()
    sp.enable(model)(ids)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=DeviceMesh.from_group(pools.GROUPS[size], DEVICE))
    model(ids)
    handle = model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.raises(NotImplementedError, match="call enable again"):
        model(ids)
    if rank:
        handle.remove()
    return errors([sp.enable(model)(ids).logits.detach()], [stock])[0]


def test_a_late_hook_under_fsdp_waits_for_all_ranks_to_enable_again(torch_ranks):
    assert max(torch_ranks.run(2, _hooked_when_sharded)) < 1e-5


def _noisy_when_sharded(rank, size):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    def flip_one_copy(_module, _args, x):
        """As a last bit does to a router, on one rank only."""
        if rank and torch.allclose(*x.unbind(1)[:2], atol=1e-6):
            x.select(1, next(turns) % 7).add_(1)

    model, turns = build(), itertools.count()
    stock = model(tokens()).logits.detach()
    xk.SequenceParallel(pools.GROUPS[size]).enable(model).model.layers[0].mlp.register_forward_hook(flip_one_copy)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=DeviceMesh.from_group(pools.GROUPS[size], DEVICE))
    return errors([model(tokens()).logits.detach()], [stock])[0], next(turns)


def test_noise_in_one_ranks_probe_leaves_fsdp_in_step(torch_ranks):
    (ours, _), (theirs, flips) = torch_ranks.run(2, _noisy_when_sharded)
    assert max(ours, theirs) < 1e-5 and flips > 0


# Where the `kernels` package is installed, the stock attention sets a variable, which a checkpoint may not.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def _compiled(_rank, size, kind, batch, wrapper):
    def compiled(model):
        return torch.compile(wrapper(model) if wrapper else model, backend="aot_eager", fullgraph=True)

    torch.compiler.reset()
    model = build(kind, num_hidden_layers=2).train()
    stock = [loss_and_gradients(model, batch(tokens(length=length))) for length in (23, 30)]
    return all(
        assert_stock(model, batch(tokens(length=n)), size, compiled, x) for n, x in zip((23, 30), stock, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "batch", "wrapper"), [("llama", padded, None), ("mistral", packed, checkpointed)])
def test_it_compiles_as_one_graph_from_its_first_call(torch_ranks, kind, batch, wrapper):
    assert all(torch_ranks.run(2, _compiled, kind, batch, wrapper))
