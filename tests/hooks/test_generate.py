"""An enabled model generates the stock tokens from a cache that is spread over the ranks."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import xkern
import xkern.torch as xk
from tests import pools
from tests.hooks.common import CHUNKED, build, checkpointed, enable, gemma_with_an_image, qwen_with_an_image, tokens
from tests.machine import DEVICE
from torch_api.hooks.transformers import tokens as step
from xkern.attention import local

STEPS = {"max_new_tokens": 7, "min_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}


def left_padded(length=11):
    real = torch.arange(length, device=DEVICE) >= torch.tensor([[0], [min(3, length - 1)]], device=DEVICE)
    return {"input_ids": tokens(length=length), "attention_mask": real.long()}


def assert_same_tokens(rank, size, model, inputs, **options):
    torch.manual_seed(0)
    stock = model.generate(**inputs, **STEPS | options)
    enable(model, size)
    torch.manual_seed(rank)
    ours = model.generate(**inputs, **STEPS | options)
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-4, rtol=1e-4)
    return ours


def _generate(rank, size, kind, changes, length, options):
    return assert_same_tokens(rank, size, build(kind, "eager", **changes), left_padded(length), **options) is not None


@pytest.mark.parametrize(
    ("size", "kind", "changes", "length", "options"),
    [
        (3, "llama", {}, 11, {"do_sample": True}),
        (4, "gpt_oss", {}, 11, {}),
        (2, "llama4_text", CHUNKED, 11, {"prefill_chunk_size": 4}),
        (4, "deepseek_v3", {"v_head_dim": 8}, 2, {"num_beams": 2}),
        (1, "gemma2", {}, 11, {"do_sample": True, "num_return_sequences": 2}),
    ],
)
def test_the_stock_tokens_whatever_each_ranks_seed(torch_ranks, size, kind, changes, length, options):
    assert all(torch_ranks.run(size, _generate, kind, changes, length, options))


def _after_an_image(rank, size, make):
    model, batch = make()
    batch["attention_mask"][1], _ = 1, batch.pop("labels")
    return assert_same_tokens(rank, size, model, batch) is not None


@pytest.mark.parametrize("make", [qwen_with_an_image, gemma_with_an_image])
def test_after_an_image(torch_ranks, make):
    assert all(torch_ranks.run(2, _after_an_image, make))


def _drafts(rank, size, kind):
    """Prompt lookup proposes tokens, and crops the cache when they are wrong."""
    ids = tokens(length=5)[:1].repeat(1, 3)
    return assert_same_tokens(rank, size, build(kind), {"input_ids": ids}, prompt_lookup_num_tokens=3) is not None


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_drafts_that_are_taken_back(torch_ranks, kind):
    assert all(torch_ranks.run(3, _drafts, kind))


def _after_training(rank, size):
    (model := checkpointed(build())).enable_input_require_grads()
    return assert_same_tokens(rank, size, model, left_padded()) is not None


def test_after_the_embeddings_were_made_to_need_gradients(torch_ranks):
    assert all(torch_ranks.run(2, _after_training))


def _stopped(rank, size):
    from transformers import MaxTimeCriteria

    def at_15(ids, _scores):
        return torch.full((len(ids),), bool(rank) and ids.shape[1] == 15, device=DEVICE)

    model, options = enable(build(), size), left_padded() | {"max_new_tokens": 9, "eos_token_id": None}
    criteria = [MaxTimeCriteria(0.0 if rank else 99.0)], [at_15], [at_15] * rank
    lengths = [model.generate(**options, stopping_criteria=x).shape[1] for x in criteria]
    return [*lengths, model.generate(**options, max_time=99.0 * rank).shape[1]]


def test_all_ranks_stop_when_one_would(torch_ranks):
    assert torch_ranks.run(2, _stopped) == [[12, 15, 15, 12]] * 2


def test_two_threads_on_one_rank():
    def generate(length):
        return model.generate(**left_padded(length), max_new_tokens=4).tolist()

    model, lengths = build(), range(5, 25)
    stock = list(map(generate, lengths))
    xk.SequenceParallel().enable(model)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(generate, lengths)) == stock
    assert generate(5) == stock[0]


def _sliding(rank, size):
    ours = assert_same_tokens(
        rank, size, build("gemma2", "eager"), left_padded(200), max_new_tokens=40, min_new_tokens=40
    )
    return [layer.keys.shape[2] for layer in ours.past_key_values.layers[:2]]


def test_a_sliding_layer_keeps_only_its_window_of_7(torch_ranks):
    assert all(sliding <= 2 * 7 and full >= 120 for sliding, full in torch_ranks.run(2, _sliding))


@torch.no_grad()
def _by_hand(_rank, size):
    import transformers

    model, ids = build(), tokens(length=1600)
    stock, cache = model(ids).logits, transformers.DynamicCache()
    enable(model, size)
    for start, end in [(0, 1000), (1000, 1001), (1001, 1510), (1510, 1600)]:  # the last outgrows the cache's room
        cache = copy.deepcopy(cache)
        logits = model(ids[:, start:end], None, None, cache).logits
        torch.testing.assert_close(logits, stock[:, start:end], atol=1e-4, rtol=1e-4)
    return cache.get_seq_length(), cache.layers[0].keys.shape[2]


def test_a_rank_holds_its_share_of_a_cache(torch_ranks):
    assert all(length == 1600 and 800 <= slots <= 800 + 256 for length, slots in torch_ranks.run(2, _by_hand))


@torch.no_grad()
def _changed_by_hand(rank, size):
    from transformers import DynamicCache

    stock, model, ids = build(), enable(build(), size), tokens()

    def filled(model):
        return model(ids, None, None, DynamicCache())[-1]

    def next_logits(model):
        cache = filled(model)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0], device=DEVICE))
        cache.crop(-15)
        return model(ids[:, :2], None, None, cache).logits

    def after_a_fork(model):
        model(ids[:, :1], None, None, cache := filled(model))
        fork = copy.copy(cache)
        fork.layers = [*map(copy.copy, cache.layers)]
        model(ids[:, 1:3], None, None, cache)
        model(ids[:, 3:5], None, None, fork)
        return model(ids[:, 5:6], None, None, cache).logits

    for logits in (next_logits, after_a_fork):
        torch.testing.assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)
    (cache := filled(model)).reset()
    cache.reset()
    # The stock `reset` of transformers 5.17 leaves keys of zeros behind, so the reference has no cache.
    anew = model(ids[:, :5], None, None, cache).logits
    torch.testing.assert_close(anew, stock(ids[:, :5]).logits, atol=1e-4, rtol=1e-4)
    cache = filled(model)
    cache.layers[-1].values = cache.layers[-1].values[:, :, :20]
    with pytest.raises(NotImplementedError, match="were replaced"):
        model(ids[:, :1], None, None, cache)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            cache = copy.deepcopy(filled(model))
            model(ids[:, :1], None, None, cache)
            for edited in (cache, filled(model)):
                edited.layers[1].keys[:, :, 3] = 0
                with pytest.raises(NotImplementedError, match="or edited"):
                    model(ids[:, :1], None, None, edited)
    cache = filled(model)
    cache.crop(-rank)
    with pytest.raises(ValueError, match="different caches"):
        # On a GPU, a step does not wait for the comparison, and the next one raises.
        assert model(ids[:, :1], None, None, cache).logits.isnan().all()
        model(ids[:, :1], None, None, cache)
    return True


@pytest.mark.parametrize("rows", [1, 2])
def test_steps_share_a_plan_and_get_dense_positions(rows):
    model, ids = xk.SequenceParallel().enable(build("llama", "eager")), tokens()[:rows]
    with torch.no_grad():
        cache = model(ids).past_key_values
        model(ids[:, :1], past_key_values=cache)
        spy = mock.patch.object(step, "parallel_cached_attention", wraps=step.parallel_cached_attention)
        with spy as attend, mock.patch.object(local, "_select", wraps=local._select) as select:
            for _ in range(3):
                model(ids[:, :1], past_key_values=cache)
    assert attend.called and not select.called
    assert all(x.is_contiguous() for call in attend.call_args_list for x in call.args[3:])


def _steps_without_a_wait(_rank, size, kind, changes):
    model, inputs = enable(build(kind, "eager", **changes), size), left_padded()
    with torch.no_grad():
        cache, mask = model(**inputs).past_key_values, inputs["attention_mask"]
        for mode in ("default", "default", "error"):  # the first steps compile, and compare their calls
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            torch.cuda.set_sync_debug_mode(mode)
            try:
                logits = model(inputs["input_ids"][:, :1], mask, past_key_values=cache).logits
            finally:
                torch.cuda.set_sync_debug_mode("default")
    return bool(logits.isfinite().all())


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "kind", "changes"), [(1, "llama", {}), (2, "mistral", {"sliding_window": 5})])
def test_a_step_does_not_make_the_host_wait(torch_ranks, size, kind, changes):
    assert all(torch_ranks.run(size, _steps_without_a_wait, kind, changes))


def _other_tokens_on_each_rank(rank, size):
    def prefer_own_token(_ids, scores):
        return scores.index_fill(1, scores.new_full((1,), 3 + rank).long(), 1e4)

    model = enable(build("llama", "eager"), size)
    with pytest.raises(ValueError, match="different input_ids"):
        model.generate(tokens(), max_new_tokens=2, min_new_tokens=2, logits_processor=[prefer_own_token])
    return True


def test_generate_raises_if_the_ranks_part_ways_in_its_last_step(torch_ranks):
    assert all(torch_ranks.run(2, _other_tokens_on_each_rank))


def test_a_cache_changes_only_through_its_own_methods(torch_ranks):
    assert all(torch_ranks.run(2, _changed_by_hand))


def _read_between_compiled_calls(_rank, size, mode):
    from transformers import DynamicCache

    torch.compiler.reset()
    stock, ids = build(num_hidden_layers=1), tokens()
    model = enable(build(num_hidden_layers=1), size)
    compiled, cache = torch.compile(model, backend="aot_eager"), DynamicCache()

    def step(start, end):
        logits = compiled(ids[:, start:end], past_key_values=cache).logits
        torch.testing.assert_close(logits, stock(ids[:, :end]).logits[:, start:], atol=1e-4, rtol=1e-4)

    with mode():
        step(0, 10)
        step(10, 11)
        earlier = cache.layers[0].keys
        step(11, 12)
        earlier.zero_()  # a stock cache has other tensors by now
        step(12, 13)
        cache.layers[0].values[:, :, 3] = 0
        with pytest.raises(NotImplementedError, match="or edited"):
            step(13, 14)
    return cache.get_seq_length()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_between_compiled_calls_raises(torch_ranks, mode):
    assert torch_ranks.run(2, _read_between_compiled_calls, mode) == [13] * 2


@torch.no_grad()
def _loaded(rank, size, folder):
    model, ids = xk.SequenceParallel().enable(build()), tokens()

    def next_logits(owner):
        return model(ids[:, :1], None, None, torch.load(folder / str(owner), weights_only=False)).logits

    torch.save(cache := model(ids)[-1], folder / str(rank))
    torch.distributed.barrier()
    with pytest.raises(ValueError, match="the same share"):
        next_logits(0)
    with pytest.raises(ValueError, match="each rank needs its own"):
        next_logits((rank + 1) % size)
    return torch.equal(next_logits(rank), model(ids[:, :1], None, None, cache).logits)


def test_a_saved_cache_serves_only_the_rank_that_made_it(torch_ranks, tmp_path):
    assert all(torch_ranks.run(4, _loaded, tmp_path))


def _sparse(_rank, size):
    def prefill(group, **sparse):
        model = xk.SequenceParallel(group).enable(build(), sparse=sparse | {"block_size": 64} if sparse else None)
        return model(tokens(length=500)).logits

    with torch.no_grad():
        dense, group = prefill(pools.GROUPS[size]), pools.GROUPS[size]
        torch.testing.assert_close(prefill(group, threshold=1.0), dense, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(prefill(group, threshold=0.3), dense, atol=1e-2)
        xkern.DensityObserver.enable()
        try:
            prefill(group, threshold=0.3)
            return xkern.DensityObserver.get_per_layer_density()
        finally:
            xkern.DensityObserver.disable()
            xkern.DensityObserver.complete_reset()


def test_a_sparse_prefill_is_observed(torch_ranks):
    ours, theirs = torch_ranks.run(2, _sparse)
    assert ours == theirs and list(ours) == [0, 1, 2, 3] and all(0.3 < density < 0.8 for density in ours.values())


def _refusals(_rank, size):
    model, inputs = build(), left_padded()
    filled = model(**inputs)[-1]
    enable(model, size)
    with pytest.raises(NotImplementedError, match=r"[dD]ynamic"):
        model.generate(**inputs, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(NotImplementedError, match="not enabled"), torch.no_grad():
        model(tokens(), None, None, filled)
    spread = model(tokens())[-1]
    with pytest.raises(NotImplementedError, match="no gradient"):
        model(tokens(), None, None, spread)
    with pytest.raises(NotImplementedError, match="only an enabled model"):
        build()(tokens(), None, None, spread)
    with pytest.raises(NotImplementedError, match="relies on its cache to forget"):
        enable(build("llama", sliding_window=7), size).generate(**inputs, max_new_tokens=2)
    return spread.get_seq_length()


def test_what_it_cannot_honour_raises(torch_ranks):
    assert torch_ranks.run(2, _refusals) == [23] * 2
