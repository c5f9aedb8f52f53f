"""With the same number of tokens on each rank, more ranks cost a rank no more memory."""

import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import pools
from tests.hooks.common import BALANCED, build, checkpointed, enable, qwen_with_an_image, tokens
from tests.machine import DEVICE
from tests.sweep_models import WholeFloats

WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "num_hidden_layers": 2}


class Peak(TorchDispatchMode):
    """Of the bytes that ops allocate. Attention is one op, whose scratch the benchmarks measure."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = {}, 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        result = op(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and not x.is_meta):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.bytes = max(self.bytes, sum(self.live.values()))
        return result


def _peak(_rank, size, work, kind="llama", changes=None, options=None):
    model = checkpointed(enable(build(kind, **WIDE | (changes or {})), size, **options or {})).train(work == "train")
    ids = torch.randint(4, 90, (1, 512 * size), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    for peak in (Peak(), Peak()):  # the first call probes, and allocates the gradients
        with peak:
            model(ids, labels=ids).loss.backward() if work == "train" else model.generate(ids, max_new_tokens=1)
    return peak.bytes


@pytest.mark.parametrize(
    ("work", "kind", "changes"), [("train", "llama", {}), ("train", "mixtral", BALANCED), ("generate", "llama", {})]
)
def test_a_ranks_peak_does_not_grow_with_the_ranks(torch_ranks, work, kind, changes):
    few, many = (max(torch_ranks.run(size, _peak, work, kind, changes)) for size in (2, 4))
    assert many < few + 512 * 256 * 4 / 4  # one whole hidden state would add eight times that


def test_whole_logits_do_make_it_grow(torch_ranks):
    few, many = (max(torch_ranks.run(size, _peak, "train", "llama", {}, {"keep_logits": True})) for size in (2, 4))
    assert many > 1.3 * few


def test_tiles_lower_the_peak(torch_ranks):
    changes = {"intermediate_size": 4096}
    whole, tiled = (torch_ranks.run(2, _peak, "train", "llama", changes, x)[0] for x in ({}, {"mlp_tile": 32}))
    assert tiled < 0.6 * whole


def _kept_after_the_forward_pass(_rank, size, layers):
    model = enable(build(**WIDE | {"num_hidden_layers": layers}), size, mlp_tile=64, keep_attention=True)
    ids, elsewhere = tokens(length=512), (lambda x: x.detach().cpu().numpy().copy(), torch.from_numpy)
    checkpointed(model).train()(ids, labels=ids)
    with torch.autograd.graph.saved_tensors_hooks(*elsewhere), Peak() as peak:
        loss = model(ids, labels=ids, use_cache=False).loss
    return loss.requires_grad and sum(peak.live.values())


def test_with_offloading_the_depth_costs_nothing(torch_ranks):
    shallow, deep = (torch_ranks.run(2, _kept_after_the_forward_pass, layers)[0] for layers in (1, 4))
    assert 0 < deep < shallow + 512 * 256 * 4 / 4


def _whole_floats(_rank, size, name):
    if name == "image":
        model, batch = qwen_with_an_image()
    else:
        model, batch = build(), {"input_ids": torch.arange(46, device=DEVICE).view(2, 23)}
        batch["labels"] = batch["input_ids"]
    enable(model, size, keep_logits=name == "kept logits")(**batch)
    with WholeFloats(2, 23) as whole:
        model(**batch).loss.backward()
    dist.barrier(pools.GROUPS[size])
    return whole.ops


@pytest.mark.parametrize("name", ["image", "kept logits"])
def test_an_image_is_placed_into_the_shard(torch_ranks, name):
    for ops in torch_ranks.run(2, _whole_floats, name):
        assert bool(ops) == (name == "kept logits"), ops
