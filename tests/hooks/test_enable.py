"""After `SequenceParallel.enable`, a transformers model gives the stock result from the whole batch, or is refused."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools, tables, tiny_models
from tests.hooks.test_models import BALANCED, DYNAMIC, LONG, MIXES, NEW_LAYERS, Smoothed, steer, tokens
from tests.machine import DEVICE
from tests.sweep_models import errors, judge, loss_and_gradients

CHUNKED = {"attention_chunk_size": 5, "floor_scale": 4, "no_rope_layers": [1, 0, 1, 0]}
CHUNKED |= {"layer_types": ["chunked_attention", "full_attention"] * 2}
# For a refusal, a part of the reason.
MODELS = [
    ("llama", DYNAMIC, None),
    ("phi3", LONG, None),
    ("gpt_oss", BALANCED, None),
    ("deepseek_v3", {"v_head_dim": 8}, None),
    ("qwen3_moe", BALANCED, None),
    ("bart", {}, None),
    ("bigbird_pegasus", {}, None),  # its causal attention says is_causal=False
    ("roberta", {}, None),
    ("gemma4_text", {}, None),
    ("qwen3_5_text", {}, MIXES),
    ("qwen3_next", {}, MIXES),
    ("lfm2", {}, MIXES),
    ("falcon_h1", {}, MIXES),
    ("mamba", {}, "no layer that uses transformers' attention interface"),
    ("bloom", {}, "its own attention"),
    ("mpt", {}, "its own attention"),
    ("xglm", {}, "its own attention"),
]


@pytest.mark.parametrize(("kind", "changes", "why"), MODELS, ids=[x[0] for x in MODELS])
def test_right_or_refused_as_the_docs_say(torch_ranks, kind, changes, why):
    for verdict, reason in torch_ranks.run(2, judge, "enable", kind, changes):
        assert verdict == ("refused" if why else "right") and (why or "") in reason, reason
    (row,) = (x for x in tables.read("transformers").splitlines() if kind in x.replace(",", " ").split("|")[2].split())
    assert row.startswith("| refused" if why else "| trains")


def build(kind="llama", attention="sdpa", **options):
    return tiny_models.build(kind, attention, **options).to(DEVICE)


def assert_stock(model, batch, size, run=None, stock=None, **settings):
    """Enables `model`. `run` makes what to call out of it."""
    group, stock = pools.GROUPS[size], stock or loss_and_gradients(model, batch)
    xk.SequenceParallel(group, **settings).enable(model)
    loss, gradients = loss_and_gradients(run(model) if run else model, batch)
    dist.all_reduce(gradients, group=group)
    found = errors((loss, gradients / size), stock)
    assert found[0] < 1e-5 and found[1] < 1e-4, found
    return True


def padded(ids):
    """One row on each side. A padded position predicts nothing."""
    index = torch.arange(ids.shape[1], device=DEVICE)
    real = torch.stack([index >= 4, index < ids.shape[1] - 6])
    labels = torch.where(real & real.roll(1, 1), ids, -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def packed(ids):
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in (9, 1, ids.shape[1] - 10)])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids, "use_cache": False}


def _batch_of(_rank, size, kind, changes, batch, settings):
    return assert_stock(build(kind, **changes).train(), batch(tokens()), size, **settings)


@pytest.mark.parametrize("batch", [padded, packed])
@pytest.mark.parametrize(
    ("size", "kind", "changes", "settings"),
    [
        (3, "mistral", {}, {"strategy": "ring"}),
        (4, "llama4_text", CHUNKED, {"strategy": "hybrid", "ulysses_size": 2}),
        (3, "mixtral", BALANCED, {"layout": "striped"}),
        (1, "gemma3_text", {}, {}),
    ],
)
def test_padding_and_packing(torch_ranks, size, kind, changes, batch, settings):
    assert all(torch_ranks.run(size, _batch_of, kind, changes, batch, settings))


def _packed_as_for_flash_attention(_rank, size, with_ends):
    batch, model = packed(tokens()[:1]), build()
    stock = loss_and_gradients(model, batch)
    model.config._attn_implementation = "flash_attention_2"
    if with_ends:
        ends = torch.tensor([0, 9, 10, 23], dtype=torch.int32, device=DEVICE)
        batch |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 13, "max_length_k": 13}
    return assert_stock(model, batch | {"use_cache": True}, size, stock=stock)


@pytest.mark.parametrize("with_ends", [False, True])
def test_a_model_loaded_for_flash_attention_keeps_its_documents(torch_ranks, with_ends):
    assert all(torch_ranks.run(2, _packed_as_for_flash_attention, with_ends))


def qwen_with_an_image():
    vision = {"depth": 2, "hidden_size": 32, "out_hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {
        "patch_size": 2,
        "temporal_patch_size": 1,
        "deepstack_visual_indexes": [0, 1],
        "num_position_embeddings": 16,
    }
    text = tiny_models.config_for("qwen3_vl_text").to_dict()
    text["rope_parameters"] |= {"mrope_section": [2, 3, 3]}
    special = {"image_token_id": 93, "video_token_id": 94, "vision_start_token_id": 92}
    model = build("qwen3_vl", head="AutoModelForImageTextToText", vision_config=vision, text_config=text, **special)
    ids = tokens()
    ids[:, 5], ids[:, 6:12] = 92, 93
    images = {
        "pixel_values": torch.randn(48, 12).to(DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 6]] * 2).to(DEVICE),
    }
    return model, padded(ids) | images | {"mm_token_type_ids": (ids == 93).int()}


def gemma_with_an_image():
    """An image's 9 tokens see each other, and are more than the sliding window's 7."""
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    vision |= {"image_size": 6, "patch_size": 2}
    model = build("gemma3", vision_config=vision, mm_tokens_per_image=9, image_token_index=93)
    ids = tokens()
    ids[:, 6:15] = 93
    return model, padded(ids) | {
        "pixel_values": torch.randn(2, 3, 6, 6).to(DEVICE),
        "token_type_ids": (ids == 93).int(),
    }


def _with_an_image(_rank, size, make):
    return assert_stock(*make(), size)


@pytest.mark.parametrize("make", [qwen_with_an_image, gemma_with_an_image])
def test_images(torch_ranks, make):
    assert all(torch_ranks.run(3, _with_an_image, make))


def _other_heads(_rank, size, kind, head):
    batch = padded(tokens())
    if "Sequence" in head:
        batch["labels"] = torch.tensor([0, 1], device=DEVICE)
    changes = {"is_decoder": False} if kind == "bert" else {}
    return assert_stock(build(kind, head=head, pad_token_id=0, **changes), batch, size)


@pytest.mark.parametrize(
    ("kind", "head"), [("llama", "AutoModelForSequenceClassification"), ("bert", "AutoModelForMaskedLM")]
)
def test_other_heads(torch_ranks, kind, head):
    assert all(torch_ranks.run(2, _other_heads, kind, head))


def _outputs(_rank, size):
    from torch.distributed.device_mesh import DeviceMesh

    model, ids, close = build(), tokens(), functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-4)
    stock = model(ids, labels=ids, output_hidden_states=True)
    sp = xk.SequenceParallel(DeviceMesh.from_group(pools.GROUPS[size], DEVICE))
    assert sp.enable(sp.enable(model)) is model
    model, lengths = copy.deepcopy(model), set()
    for module in (model.model.layers[0].mlp, model.model.layers[-1].mlp, model.lm_head):
        module.register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
    close(model(ids, output_hidden_states=True).hidden_states, stock.hidden_states)
    close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, stock.logits)
    close(model(ids[:, :1]).logits, stock.logits[:, :1])
    close(model.model(ids, return_dict=False)[0], stock.hidden_states[-1])
    close(model(ids, labels=ids, num_items_in_batch=88).loss, stock.loss / 2)
    with pytest.raises(ValueError, match="batch_size"):  # as the stock loss does
        model(ids, labels=ids[:, 1:])
    lengths.clear()
    loss, logits, *_ = model(ids, None, None, None, None, ids, return_dict=False)
    close((loss, sp.gather(logits, seq_len=23)), (stock.loss, stock.logits))
    return lengths


def test_outputs_are_whole_but_for_the_logits_beside_a_loss(torch_ranks):
    assert torch_ranks.run(4, _outputs) == [{6}] * 4


def _saved_bytes(_rank, size):
    def saved(model):
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        ids = torch.randint(4, 90, (1, 512), generator=torch.Generator().manual_seed(0)).to(DEVICE)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = model(ids, labels=ids).loss
        weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
        return loss.requires_grad * sum(count for place, count in storages.items() if place not in weights)

    model = build(intermediate_size=128, vocab_size=512)
    return saved(xk.SequenceParallel(pools.GROUPS[size]).enable(copy.deepcopy(model))) / saved(model)


def test_a_rank_of_4_keeps_under_a_third_of_the_activations(torch_ranks):
    assert all(0.2 < share < 0.3 for share in torch_ranks.run(4, _saved_bytes))


def _new_module(layer):
    layer.mlp = Smoothed()


def _new_forward(layer):
    layer.mlp.forward = Smoothed().forward


def _read_first_tokens(layer):
    read = []
    layer.mlp.register_forward_pre_hook(lambda _module, args: read.append(args[0][:, :100]))


CHANGES = NEW_LAYERS | {_new_module: MIXES, _new_forward: MIXES, _read_first_tokens: "index in the shard"}


def _with_a_new_layer(_rank, size, change, after_a_call):
    model = xk.SequenceParallel(pools.GROUPS[size]).enable(build()).train()
    if after_a_call:
        model(tokens())
    change(model.model.layers[2])
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=CHANGES[change]):
            model(tokens())
    return all(x.isfinite().all() for x in model.buffers()) and model.model.training


@pytest.mark.parametrize("after_a_call", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_no_list_names_is_refused(torch_ranks, change, after_a_call):
    assert all(torch_ranks.run(2, _with_a_new_layer, change, after_a_call))


@torch.no_grad()
def _hooked_between_layers(_rank, size, steered):
    def results(model):
        read, ids = [], tokens(length=60)
        model(ids)
        model.model.layers[1].register_forward_hook(steer(steered))
        model.model.layers[2].register_forward_pre_hook(lambda _, args: read.append(args[0]))
        return model(ids).logits, read[-1]

    return max(errors(results(xk.SequenceParallel(pools.GROUPS[size]).enable(build())), results(build())))


@pytest.mark.parametrize("steered", [-1, slice(50, 55)], ids=["last", "past the probe"])
def test_a_hook_on_a_layer_reads_and_edits_all_tokens(torch_ranks, steered):
    assert max(torch_ranks.run(2, _hooked_between_layers, steered)) < 1e-5


def _hooks_that_see_a_shard(rank, size):
    model, means = xk.SequenceParallel(pools.GROUPS[size]).enable(build()), []
    model.model.layers[1].mlp.register_forward_hook(lambda _module, _args, x: means.append(x[..., :5].mean()))
    with pytest.warns(UserWarning, match="only this rank's tokens"):
        model(tokens())
    if rank:
        model.model.layers[1].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="different hooks on their layers"):
        model(tokens())
    return True


def test_a_hook_never_gets_a_shard_in_silence(torch_ranks):
    assert all(torch_ranks.run(2, _hooks_that_see_a_shard))


def _with_a_late_loss(_rank, size):
    stock, model, ids = build(), xk.SequenceParallel(pools.GROUPS[size]).enable(build()), tokens()
    model(ids, labels=ids)
    stock.loss_function = model.loss_function = lambda logits, **_: logits.logsumexp(-1).square().sum()
    with pytest.warns(UserWarning, match="each rank holds all logits"):
        return errors(*([x(ids, labels=ids).loss.detach()] for x in (model, stock)))[0]


def test_a_loss_that_is_set_after_the_first_call_is_the_stock_one(torch_ranks):
    assert max(torch_ranks.run(2, _with_a_late_loss)) < 1e-5


def _changed_layers(_rank, size):
    changes = lambda x: x.pop(0), lambda x: x.pop(-1)
    for change in changes:
        model = xk.SequenceParallel(pools.GROUPS[size]).enable(build())
        model(tokens())
        change(model.model.layers)
        with pytest.raises(NotImplementedError, match="before enabling"):
            model(tokens(), use_cache=False)
    return True


def test_layers_that_change_later_never_leave_a_shard_as_the_result(torch_ranks):
    assert all(torch_ranks.run(2, _changed_layers))


def _different_inputs(rank, size):
    model, batch = xk.SequenceParallel(pools.GROUPS[size]).enable(build()), padded(tokens())
    for name in batch:
        changed = batch[name].clone()
        changed[0, 7] -= rank
        with pytest.raises(ValueError, match=f"ranks 0 and 1 have different {name}"):
            model(**batch | {name: changed})
    for mine in ({"input_ids": tokens()[:, rank:]}, {"input_ids": tokens(), "labels": tokens() if rank else None}):
        with pytest.raises(ValueError, match="different shapes"):
            model(**mine)
    with pytest.raises(ValueError, match="different inputs_embeds"):
        model(inputs_embeds=torch.full((1, 8, 32), 1.0 + rank, device=DEVICE))
    return float(model(**batch).loss.detach())


def test_ranks_with_different_inputs_get_an_error_and_can_go_on(torch_ranks):
    ours, theirs = torch_ranks.run(2, _different_inputs)
    assert ours == theirs


def test_what_it_cannot_honour_raises():
    import transformers

    sp, ids = xk.SequenceParallel(), tokens()
    for settings, message in [
        ({"layout": "z"}, "layout"),
        ({"wire": "int3"}, "wire"),
        ({"ulysses_size": 2}, "divisor"),
    ]:
        with pytest.raises(ValueError, match=message):
            xk.SequenceParallel(**settings)
    with pytest.raises(TypeError, match="a transformers model or a diffusers transformer"):
        sp.enable(torch.nn.Linear(1, 1))
    with pytest.raises(NotImplementedError, match="an encoder and a decoder"):
        sp.enable(build("bart", head="AutoModelForSeq2SeqLM"))
    with pytest.raises(ValueError, match="threshold"):
        sp.enable(build(), sparse={"threshold": 2})
    with pytest.raises(NotImplementedError, match="dropout"):
        sp.enable(build(attention_dropout=0.1)).train()(ids)
    model = sp.enable(build())
    with pytest.raises(NotImplementedError, match="its own attention mask"):
        model(ids, attention_mask=torch.ones(2, 1, 23, 23, dtype=torch.bool, device=DEVICE))
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="attention_mask"):
        model(ids, attention_mask=torch.ones_like(ids)[:, 1:])
    with pytest.raises(NotImplementedError, match="shares its config"):
        transformers.LlamaForCausalLM(model.config).to(DEVICE)(ids)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="after the model was enabled"):
        model(ids)
