"""Models in which an indexer chooses 6 keys for each query."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xkern.torch as xk
from tests import sweep_kernels
from tests.hooks.common import assert_stock, build, checkpointed, enable, packed, padded, tokens
from tests.hooks.test_hybrids import each_alone
from tests.sweep_models import errors, judge_generation, listed, loss_and_gradients
from xkern.attention.topk import portable

SHARED = {"indexer_types": ["full", "shared"] * 2}
KINDS = {"deepseek_v32": {}, "hy_v4": SHARED, "qwen4_text": {}, "dots3_note_text": {}}
OTHERS = {"glm_moe_dsa": SHARED, "axk2": {}, "qwen4_moe_text": {}, "qwen4_exp_text": {}}
every_kind = pytest.mark.parametrize("kind", [*KINDS, *(pytest.param(x, marks=pytest.mark.sweep) for x in OTHERS)])


def model_of(kind, **changes):
    return build(kind, "eager", **(KINDS | OTHERS)[kind], **changes)


def _packed(_rank, size, kind):
    model = model_of(kind).train()
    return assert_stock(checkpointed(model), packed(tokens()), size, stock=each_alone(model, tokens()))


@every_kind
def test_packed_documents_stay_apart_under_checkpointing(torch_ranks, kind):
    assert all(torch_ranks.run(3, _packed, kind))


def _padded(_rank, size, kind):
    return assert_stock(model_of(kind), padded(tokens()), size)


@every_kind
def test_padding_with_the_default_cache_and_generation(torch_ranks, kind):
    assert all(torch_ranks.run(2, _padded, kind))
    assert [verdict for verdict, _ in torch_ranks.run(2, judge_generation, kind)] == ["right"] * 2
    assert kind in listed("trains and generates")


@pytest.mark.parametrize("way", sweep_kernels.WAYS)
@pytest.mark.parametrize("kind", ["deepseek_v32", "qwen4_text"])
def test_enable_kernels(kind, way):
    assert sweep_kernels.judge(model_of(kind), way)[0] == "right"


class Shapes(TorchDispatchMode):
    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.seen += [x.shape for x in tree_leaves(result) if torch.is_tensor(x)]
        return result


def test_nothing_has_all_queries_by_all_keys_and_no_key_is_expanded(monkeypatch):
    monkeypatch.setattr(portable, "_ELEMENTS", 2**14)
    stock, ids = model_of("deepseek_v32"), tokens(length=41)
    model = xk.enable_kernels(copy.deepcopy(stock))
    for x, is_dense in ((stock, True), (model, False)):
        with Shapes() as shapes:
            shapes.seen = []
            x(ids, use_cache=False)
        assert any(shape.count(41) > 1 for shape in shapes.seen) == is_dense
        assert ((2, 1, 41, 2 * (8 + 16)) in shapes.seen) == is_dense  # kv_b_proj's result


def test_lora_on_the_absorbed_projection():
    from peft import LoraConfig, get_peft_model

    def adapted(dropout):
        config = LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, lora_dropout=dropout)
        return get_peft_model(model_of("deepseek_v32"), config).train()

    stock, batch = adapted(0.0), {"input_ids": tokens(), "labels": tokens()}
    ours = loss_and_gradients(xk.enable_kernels(copy.deepcopy(stock)), batch)
    assert max(errors(ours, loss_and_gradients(stock, batch))) < 1e-4
    with pytest.raises(NotImplementedError, match="without bias or dropout"):
        xk.enable_kernels(adapted(0.1))(**batch)


def _refusals(_rank, size):
    with pytest.raises(NotImplementedError, match="drop keep_attention"):
        enable(model_of("deepseek_v32"), size, keep_attention=True)(tokens())
    with pytest.raises(NotImplementedError, match="no dropout"):
        enable(model_of("deepseek_v32", attention_dropout=0.1).train(), size)(tokens())


def test_what_it_cannot_honour_raises(torch_ranks):
    torch_ranks.run(2, _refusals)


def test_an_indexer_with_another_formula_is_refused():
    model = xk.enable_kernels(model_of("deepseek_v32"))
    model.model.layers[0].self_attn.indexer.softmax_scale = -1.0
    with pytest.raises(NotImplementedError, match="scores its keys in another way"):
        model(tokens())


def _compiled(_rank, size, kind):
    model = model_of(kind)
    run = lambda x: torch.compile(x, backend="aot_eager", fullgraph=True)  # noqa: E731
    model.set_experts_implementation("batched_mm")
    return assert_stock(model, packed(tokens()), size, run, stock=each_alone(model, tokens()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v32", "qwen4_text"])
def test_compiled(torch_ranks, kind):
    assert all(torch_ranks.run(2, _compiled, kind))
