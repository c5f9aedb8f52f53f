"""Hooks and modules of the user's own give the stock result in an enabled model, or are refused."""

import pytest
import torch

from tests.hooks.common import MIXES, assert_stock, build, checkpointed, enable, tokens
from tests.machine import DEVICE
from tests.sweep_models import errors, loss_and_gradients


def steer(index):
    def hook(_module, _args, x):
        x[:, index] += torch.linspace(-1, 1, 32, device=x.device)

    return hook


class Applies(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def after_the_mlp(function):
    def change(layer):
        layer.mlp = torch.nn.Sequential(layer.mlp, Applies(function))

    return change


def _with_a_capacity(x):
    """Experts that take their first 64 tokens, which a short row never fills."""
    chosen = torch.nn.functional.one_hot((x[..., 0] > 0).long(), 2)
    return x * ((chosen.cumsum(1) * chosen).sum(-1, keepdim=True) <= 64)


def _closed_convolution(layer):
    """Its result is zero, but not its weight's gradient."""
    layer.convolution = torch.nn.Conv1d(32, 32, 2, padding=1, bias=False, device=DEVICE)
    torch.nn.init.zeros_(layer.convolution.weight)
    layer.mlp.register_forward_hook(lambda _module, _args, x: x + layer.convolution(x.mT).mT[:, :-1])


def _scale_by_length(layer):
    def scale(_module, args, kwargs):
        factor = (kwargs["position_ids"].max() / 20).clamp(min=1)
        return args, kwargs | {"position_embeddings": tuple(factor * x for x in kwargs["position_embeddings"])}

    layer.self_attn.register_forward_pre_hook(scale, with_kwargs=True)


def _new_forward(layer):
    layer.mlp.forward = lambda x: x + x.roll(1, 1)


CHANGES = {
    "hook on the last token": lambda layer: layer.mlp.register_forward_hook(steer(-1)),
    "hook on far tokens": lambda layer: layer.mlp.up_proj.register_forward_hook(steer(slice(100, 200))),
    "hook on a layer": lambda layer: layer.register_forward_hook(steer(slice(50, 55))),
    "closed convolution": _closed_convolution,
    "scale by length": _scale_by_length,
    "new forward": _new_forward,
    "each token alone": after_the_mlp(torch.tanh),
    "capacity": after_the_mlp(_with_a_capacity),
    "mean": after_the_mlp(lambda x: x - x.mean(1, keepdim=True)),
    "late temperature": after_the_mlp(lambda x: x * (1 + torch.arange(x.shape[1], device=DEVICE) // 200)[:, None]),
    "long rows": after_the_mlp(lambda x: x * 2 if x.shape[1] > 200 else x),
}


def _changed(_rank, size, name, options):
    ids, stock, model = (
        tokens(length=256),
        build(num_hidden_layers=2),
        enable(build(num_hidden_layers=2), size, **options),
    )
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    checkpointed(model).train()(**batch)
    for x in (stock, model):
        CHANGES[name](x.model.layers[0])
    loss, gradients = loss_and_gradients(model, batch)
    torch.distributed.all_reduce(gradients, group=model.model.xkern_decoder.settings.split.group)
    return max(errors((loss, gradients / size), loss_and_gradients(stock, batch)))


@pytest.mark.parametrize("name", CHANGES)
def test_code_that_comes_after_the_first_call_gives_the_stock_result(torch_ranks, name):
    assert max(torch_ranks.run(2, _changed, name, {})) < 1e-4


@pytest.mark.parametrize("name", ["hook on far tokens", "capacity", "each token alone"])
def test_also_in_tiles(torch_ranks, name):
    assert max(torch_ranks.run(2, _changed, name, {"mlp_tile": 32})) < 1e-4


def _set_later(_rank, size):
    def logits(model):
        shift = []
        model.model.layers[1].mlp.register_forward_hook(lambda *data: steer(-1)(*data) if shift else None)
        model(tokens())
        shift.append(True)
        return [model(tokens()).logits.detach()]

    return errors(logits(enable(build(), size)), logits(build()))[0]


def test_a_hook_that_acts_only_from_its_second_call(torch_ranks):
    assert max(torch_ranks.run(2, _set_later)) < 1e-5


def _reading(_rank, size, name):
    def read(model):
        seen = []
        model.get_submodule(name).register_forward_hook(lambda _module, _args, x: seen.append(x.detach()))
        model(tokens(), labels=tokens())
        return seen

    return max(errors(read(enable(build(), size)), read(build())))


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.1.self_attn.q_proj", "model.norm", "lm_head"])
def test_a_hook_is_called_once_with_all_tokens(torch_ranks, name):
    assert max(torch_ranks.run(3, _reading, name)) < 1e-5


def _with_its_own_layer(_rank, size):
    model = build()
    stock = type(model.model.layers[1])

    class Scaled(stock):
        def forward(self, x, **options):
            return super().forward(x, **options) * 1.5

    class Smoothed(stock):
        def forward(self, x, **options):
            return super().forward(x + x.roll(1, 1), **options)

    model.model.layers[1].__class__ = Scaled
    assert_stock(model, {"input_ids": tokens(), "labels": tokens()}, size)
    model.model.layers[1].__class__ = Smoothed
    with pytest.raises(NotImplementedError, match=MIXES):
        model(tokens())
    return True


def test_a_layer_of_ones_own_is_right_or_refused(torch_ranks):
    assert all(torch_ranks.run(2, _with_its_own_layer))


def _handing_arguments_on(_rank, size, name):
    model, ids = build(num_hidden_layers=2), tokens()
    part = model.get_submodule(name)

    class HandsOn(type(part)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    part.__class__, stock = HandsOn, model(ids).logits.detach()
    assert_stock(model, {"input_ids": ids, "labels": ids}, size)
    return errors([model(ids).logits.detach()], [stock])[0]


@pytest.mark.parametrize("name", ["", "model", "model.layers.1"])
def test_a_subclass_that_takes_any_arguments(torch_ranks, name):
    assert max(torch_ranks.run(2, _handing_arguments_on, name)) < 1e-5


def _with_a_loss_of_its_own(_rank, size):
    def of_the_hardest(logits, labels, **_):
        """On a short row it is the plain mean."""
        losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
        losses = losses[labels[:, 1:] >= 0]
        return losses.topk(min(len(losses), 64)).values.mean()

    model, ids = build(num_hidden_layers=1), tokens(length=128)
    model.loss_function = of_the_hardest
    return assert_stock(model, {"input_ids": ids, "labels": ids}, size)


def test_a_loss_that_differs_only_on_long_rows(torch_ranks):
    assert all(torch_ranks.run(2, _with_a_loss_of_its_own))


def _refusals(rank, size):
    model, mixes = enable(build(), size), []
    after_the_mlp(lambda x: x.flip(1) if mixes else x)(model.model.layers[1])
    model(tokens())
    mixes.append(True)
    with pytest.raises(NotImplementedError, match="Applies now uses flip across the tokens"):
        model(tokens())
    enable(model, size)(tokens())

    handle = model.model.layers[1].register_full_backward_hook(lambda *_: None)
    with pytest.raises(NotImplementedError, match="a backward hook"):
        model(tokens())
    handle.remove()
    model.model.layers[1].self_attn.is_causal = False
    with pytest.raises(NotImplementedError, match="its mask is causal"):
        model(tokens())
    if rank:
        model.model.layers[1].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="different hooks on their layers"):
        model(tokens())
    return True


def test_what_it_cannot_honour_raises(torch_ranks):
    assert all(torch_ranks.run(2, _refusals))
