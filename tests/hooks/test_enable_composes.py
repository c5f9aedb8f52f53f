"""An enabled model under the wrappers that training puts around it."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools
from tests.hooks.common import BALANCED, assert_stock, build, checkpointed, enable, packed, padded, tokens
from tests.machine import DEVICE, GPU
from tests.sweep_models import errors, loss_and_gradients
from torch_api.hooks.shards import Split


def reentrant(model):
    return checkpointed(model, reentrant=True)


def offloaded(model):
    if not GPU:  # nothing can be pinned
        mock.patch("transformers.modeling_utils.save_on_cpu", lambda **_: torch.autograd.graph.save_on_cpu()).start()
    return checkpointed(model, offload=True)


def wrapped_layers(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    apply_activation_checkpointing(model, check_fn=lambda x: type(x).__name__.endswith("DecoderLayer"))
    return model


def _recomputed(_rank, size, wrapper, options):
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
    return assert_stock(model, batch, size, lambda x: TwoCalls(wrapper(x)), stock, options)


WRAPPERS = [checkpointed, reentrant, offloaded, wrapped_layers]
THRIFTY = {"keep_attention": True, "mlp_tile": 5}


@pytest.mark.parametrize("options", [{}, THRIFTY], ids=["plain", "thrifty"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_checkpointing(torch_ranks, wrapper, options):
    assert all(torch_ranks.run(2, _recomputed, wrapper, options))


def _forward_passes(_rank, size, wrapper, keep_attention):
    model = wrapper(enable(build(), size, keep_attention=keep_attention)).train()
    with mock.patch.object(Split, "attention", autospec=True, side_effect=Split.attention) as attention:
        model(**packed(tokens())).loss.backward()
    return attention.call_count


@pytest.mark.parametrize(("size", "wrapper"), [(1, checkpointed), *((2, x) for x in WRAPPERS)])
def test_kept_attention_runs_once_in_each_of_the_4_layers(torch_ranks, size, wrapper):
    assert [torch_ranks.run(size, _forward_passes, wrapper, keeps)[0] for keeps in (False, True)] == [8, 4]


def _tiled(_rank, size, kind, changes):
    return assert_stock(build(kind, **changes).train(), padded(tokens()), size, checkpointed, None, {"mlp_tile": 4})


@pytest.mark.parametrize(
    ("size", "kind", "changes"), [(1, "qwen3", {}), (2, "qwen2_moe", BALANCED), (2, "gemma4_text", {})]
)
def test_mlp_tile(torch_ranks, size, kind, changes):
    assert all(torch_ranks.run(size, _tiled, kind, changes))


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


def _other_adapters(_rank, size, name):
    import peft

    def adapted():
        model, lora = build(), {"task_type": "CAUSAL_LM", "init_lora_weights": name == "fresh aLoRA"}
        if "aLoRA" in name:
            return peft.get_peft_model(model, peft.LoraConfig(alora_invocation_tokens=[3], **lora))
        if name == "prompt":
            return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        model = peft.get_peft_model(model, peft.LoraConfig(**lora))
        model.add_adapter("other", peft.LoraConfig(**lora))
        return model.eval()

    ids = tokens(length=4 if name == "fresh aLoRA" else 80)
    ids[:, -2 if name == "fresh aLoRA" else -48] = 3
    rows = {"adapter_names": ["other", "default"]} if name == "for each row" else {}
    return assert_stock(adapted(), {"input_ids": ids, "labels": ids} | rows, size)


@pytest.mark.parametrize("name", ["fresh aLoRA", "trained aLoRA", "for each row", "prompt"])
def test_other_adapters(torch_ranks, name):
    assert all(torch_ranks.run(2, _other_adapters, name))


def test_prefix_tuning_is_refused_by_name():
    import peft

    model = peft.get_peft_model(build(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(NotImplementedError, match="prefix tuning"):
        xk.SequenceParallel().enable(model)(tokens(), labels=tokens())


def _samples(_rank, size):
    sampler = xk.SequenceParallel(dist.new_subgroups(size // 2)[0]).sampler(range(10), seed=3)
    sampler.set_epoch(1)
    return list(sampler)


def test_the_sampler_gives_each_group_its_samples(torch_ranks):
    a, b, c, d = torch_ranks.run(4, _samples)
    assert a == b and c == d and sorted(a + c) == list(range(10))
    with pytest.raises(TypeError, match="rank"):
        xk.SequenceParallel().sampler(range(10), rank=0)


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
        with mock.patch.object(Split, "attention", autospec=True, side_effect=Split.attention) as attention:
            (loss := model(**batches[mine]).loss).backward()
    assert attention.call_count == 8, "the layers were not recomputed"
    gradients = torch.cat(
        [(x.grad.full_tensor() if wrapper == "fsdp" else x.grad).flatten() for x in model.parameters()]
    )
    return errors((loss.detach(), gradients), (stock[mine][0], (stock[0][1] + stock[1][1]) / 2))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_over_all_ranks_needs_no_factor(torch_ranks, wrapper, quantized):
    for loss, gradients in torch_ranks.run(4, _on_a_mesh, wrapper, quantized):
        assert loss < 1e-5 and (1e-4 < gradients < 0.02 if quantized else gradients < 1e-4)


def _with_units(rank, _size, units):
    """The two groups have batches of other lengths, and so would have other numbers of chunks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, batches = (
        build(tie_word_embeddings=units == "tied").train(),
        [packed(tokens(length=length)) for length in (23, 50)],
    )
    stock = [loss_and_gradients(model, batch) for batch in batches]
    model.zero_grad()
    checkpointed(xk.SequenceParallel(dist.new_subgroups(2)[0]).enable(model, **THRIFTY))
    body, mesh = model.model, init_device_mesh(DEVICE, (4,))
    others = {"backbone": [body], "ends": [body.embed_tokens, model.lm_head], "joined": [[body.norm, model.lm_head]]}
    others["tied"] = [[body.norm, body.embed_tokens, model.lm_head]]  # this and "joined" are accelerate's
    for module in (*body.layers, *others[units], model):
        fully_shard(module, mesh=mesh)
    for is_hooked in (False, False, True):
        model.zero_grad()
        if is_hooked:
            body.layers[0].mlp.register_forward_hook(lambda *_: None)
        with mock.patch("torch_api.hooks.transformers.loss.CHUNK_LOGITS", 10 * 96):
            (loss := model(**batches[rank // 2]).loss).backward()
        gradients = torch.cat([x.grad.full_tensor().flatten() for x in model.parameters()])
        found = errors((loss.detach(), gradients), (stock[rank // 2][0], (stock[0][1] + stock[1][1]) / 2))
        assert max(found) < 1e-4, found
    return True


@pytest.mark.parametrize("units", ["backbone", "ends", "joined", "tied"])
def test_any_module_may_be_a_unit_of_fsdp(torch_ranks, units):
    assert all(torch_ranks.run(4, _with_units, units))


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
