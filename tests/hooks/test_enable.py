"""After `SequenceParallel.enable`, a transformers model gives the stock result from the whole batch, or is refused."""

import copy
import functools
from unittest import mock

import pytest
import torch

import xkern.torch as xk
from tests import pools
from tests.hooks.common import (
    BALANCED,
    CHUNKED,
    MIXES,
    assert_stock,
    build,
    checkpointed,
    enable,
    gemma_with_an_image,
    packed,
    padded,
    qwen_with_an_image,
    tokens,
)
from tests.machine import DEVICE
from tests.sweep_models import errors, judge, listed, loss_and_gradients

DYNAMIC = {
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
    "max_position_embeddings": 18,
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
LONG = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 18, "max_position_embeddings": 64}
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
    ("jamba", {}, MIXES),
    ("minimax", {}, MIXES),
    ("mamba", {}, "no layer that uses transformers' attention interface"),
    ("bloom", {}, "its own attention"),
    ("mpt", {}, "its own attention"),
    ("xglm", {}, "its own attention"),
]


@pytest.mark.parametrize(("kind", "changes", "why"), MODELS, ids=[x[0] for x in MODELS])
def test_right_or_refused_as_the_docs_say(torch_ranks, kind, changes, why):
    for verdict, reason, is_flat in torch_ranks.run(2, judge, kind, changes):
        assert verdict == ("refused" if why else "right") and (why or "") in reason, reason
        assert is_flat == (kind in listed("trains and generates, flat")), reason
    assert kind in listed("refused" if why else "trains")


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
    model = copy.deepcopy(model)
    close(model(ids, output_hidden_states=True).hidden_states, stock.hidden_states)
    close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, stock.logits)
    close(model(ids[:, :1]).logits, stock.logits[:, :1])
    close(model.model(ids, return_dict=False)[0], stock.hidden_states[-1])
    close(model(ids, labels=ids, num_items_in_batch=88).loss, stock.loss / 2)
    with pytest.raises(ValueError, match="batch_size"):  # as the stock loss does
        model(ids, labels=ids[:, 1:])
    assert model(ids, labels=ids).logits is None
    close(model(ids, logits_to_keep=3).logits, stock.logits[:, -3:])
    loss, logits, *_ = sp.enable(model, keep_logits=True)(ids, None, None, None, None, ids, return_dict=False)
    close((loss, logits), (stock.loss, stock.logits))
    return logits.requires_grad


@pytest.mark.parametrize("size", [1, 4])
def test_no_output_is_ever_a_shard(torch_ranks, size):
    assert all(torch_ranks.run(size, _outputs))


def _with_a_z_loss(_rank, size):
    class WithZLoss(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **batch):
            outputs = self.model(**batch)
            outputs.loss = outputs.loss + outputs.logits[:, -1].logsumexp(-1).square().mean()
            return outputs

    model, batch = build(), {"input_ids": tokens(), "labels": tokens()}
    stock = loss_and_gradients(WithZLoss(model), batch)
    return assert_stock(model, batch, size, WithZLoss, stock, {"keep_logits": True})


def test_kept_logits_have_their_gradient(torch_ranks):
    assert all(torch_ranks.run(2, _with_a_z_loss))


def _in_chunks(_rank, size, kind, changes, name):
    model, batch = build(kind, "eager", **changes), padded(tokens())
    batch["labels"][:, 8:17] = -100  # so that some chunks have no label
    batch |= {
        "shift_labels": {"shift_labels": batch["labels"].clone()},
        "count": {"num_items_in_batch": torch.tensor(70)},
    }.get(name, {})
    with mock.patch("torch_api.hooks.transformers.loss.CHUNK_LOGITS", 4 * 96):
        return assert_stock(model, batch, size) and model(**batch).logits is None


@pytest.mark.parametrize(
    ("size", "kind", "changes", "name"),
    [
        (1, "llama", {"tie_word_embeddings": True}, "count"),
        (2, "gemma2", {"final_logit_softcapping": 0.5}, "shift_labels"),
        (3, "cohere", {"logit_scale": 3.0}, ""),
        (2, "bart", {}, ""),  # it does not shift its labels
    ],
)
def test_the_loss_in_chunks_is_the_models_own(torch_ranks, size, kind, changes, name):
    assert all(torch_ranks.run(size, _in_chunks, kind, changes, name))


def _with_embeddings(_rank, size):
    def gradient(model):
        x = torch.linspace(-1, 1, 2 * 23 * 32, device=DEVICE).sin().view(2, 23, 32).requires_grad_()
        model(inputs_embeds=x, labels=tokens()).loss.backward()
        return [x.grad]

    options = {"process_group": pools.GROUPS[size], "find_unused_parameters": True}
    model = torch.nn.parallel.DistributedDataParallel(enable(build(), size), **options)
    return errors(gradient(model), gradient(build()))[0]


def test_embeddings_get_the_stock_gradient_on_every_rank(torch_ranks):
    assert max(torch_ranks.run(2, _with_embeddings)) < 1e-4


def _attention_dropout(_rank, size):
    """The gradient has the masks of the forward pass, so it is the same however the layers are recomputed."""
    ids, results = tokens(), []
    for keeps, is_checkpointed in ((False, False), (False, True), (True, True)):
        model = enable(build(attention_dropout=0.5, num_hidden_layers=2), size, keep_attention=keeps).train()
        torch.manual_seed(3)
        batch = {"input_ids": ids, "labels": ids, "use_cache": False}
        results.append(loss_and_gradients(checkpointed(model) if is_checkpointed else model, batch))
    assert max(max(errors(x, results[0])) for x in results[1:]) < 1e-5
    assert errors(loss_and_gradients(model.eval(), batch), results[0])[1] > 0.05
    return results[0][0].item()


def test_attention_dropout_under_checkpointing(torch_ranks):
    assert len(set(torch_ranks.run(2, _attention_dropout))) == 1


def _dropout_masks(_rank, size, is_checkpointed):
    """With only this bias left, the last hidden state shows each token's mask."""
    model = build("gpt2", resid_pdrop=0.5, attn_pdrop=0.0, embd_pdrop=0.0, n_layer=1).train()
    bias = model.transformer.h[0].mlp.c_proj.bias
    with torch.no_grad():
        for x in model.parameters():
            x.fill_(x is bias or x is model.transformer.ln_f.weight)
    model.transformer.ln_f = torch.nn.Identity()
    enable(checkpointed(model) if is_checkpointed else model, size)
    torch.manual_seed(0)
    first, second = (model.transformer(tokens(length=64)[:1], use_cache=False)[0][0] for _ in range(2))
    first.sum().backward()
    torch.distributed.all_reduce(bias.grad, group=pools.GROUPS[size])
    torch.testing.assert_close(bias.grad / size, first.detach().sum(0))  # so the backward pass had the same masks
    return len(torch.cat([first, second]).unique(dim=0)), torch.rand(1, device=DEVICE).item()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_each_token_has_its_own_dropout_and_the_ranks_still_sample_alike(torch_ranks, is_checkpointed):
    ours, theirs = torch_ranks.run(2, _dropout_masks, is_checkpointed)
    assert ours == theirs and ours[0] == 128


def _with_a_late_loss(_rank, size):
    stock, model, ids = build(), enable(build(), size), tokens()
    model(ids, labels=ids)
    stock.loss_function = model.loss_function = lambda logits, **_: logits.logsumexp(-1).square().sum()
    return errors(*([x(ids, labels=ids).loss.detach()] for x in (model, stock)))[0]


def test_a_loss_that_is_set_after_the_first_call_is_the_stock_one(torch_ranks):
    assert max(torch_ranks.run(2, _with_a_late_loss)) < 1e-5


def _changed_layers(_rank, size):
    stock, model = build(), enable(build(), size)
    model(tokens())
    for index in (0, -1):
        for x in (stock, model):
            x.model.layers.pop(index)
        torch.testing.assert_close(*(x(tokens(), use_cache=False).logits for x in (model, stock)), atol=1e-5, rtol=1e-4)
    return True


def test_layers_may_change_later(torch_ranks):
    assert all(torch_ranks.run(2, _changed_layers))


def _different_inputs(rank, size):
    model, batch = enable(build(), size), padded(tokens())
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
    for name, value, error in [
        ("mlp_tile", 0, ValueError),
        ("mlp_tile", 1.5, TypeError),
        ("keep_logits", "no", TypeError),
    ]:
        with pytest.raises(error, match=name):
            sp.enable(build(), **{name: value})
    with pytest.raises(NotImplementedError, match="no MLP module"):
        sp.enable(build("opt"), mlp_tile=8)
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
