"""A function transform gives the right derivative or raises."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch

import xkern.jax
import xkern.torch as xk
from tests import pools
from tests.fronts import to_torch
from tests.machine import DEVICE
from tests.op_table import DIFFERENTIABLE

every_op = pytest.mark.parametrize("name", DIFFERENTIABLE)


def problem(name, rng):
    """A function of the float arguments, and those."""
    function, make = DIFFERENTIABLE[name]
    arguments = [to_torch(x) for x in make(rng, 96)]
    floats = tuple(x for x in arguments if x.is_floating_point())
    return lambda *x: function(xk, *x, *arguments[len(floats) :]).float().square().sum(), floats


def by_autograd(loss, floats):
    leaves = [x.clone().requires_grad_() for x in floats]
    return torch.autograd.grad(loss(*leaves), leaves)


@every_op
def test_grad_and_its_compositions_with_vmap(rng, name):
    (loss, first), (_, second) = problem(name, rng), problem(name, rng)
    every, stacked = tuple(range(len(first))), [torch.stack(pair) for pair in zip(first, second, strict=True)]
    expected = [by_autograd(loss, x) for x in (first, second)]
    both = tuple(map(torch.stack, zip(*expected, strict=True)))
    torch.testing.assert_close(torch.func.grad(loss, every)(*first), expected[0])
    torch.testing.assert_close(torch.func.jacrev(loss, every)(*first), expected[0])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss, every))(*stacked), both)
    torch.testing.assert_close(torch.func.grad(lambda *x: torch.vmap(loss)(*x).sum(), every)(*stacked), both)
    torch.testing.assert_close(by_autograd(lambda *x: torch.vmap(loss)(*x).sum(), stacked), both)


@every_op
def test_forward_mode_and_second_derivatives_raise(rng, name):
    loss, floats = problem(name, rng)

    def slope(*x):
        return torch.func.grad(loss, min(len(x) - 1, 1))(*x).float().square().sum()

    with pytest.raises(NotImplementedError, match="reverse-mode"):
        torch.func.jvp(loss, floats, floats)
    with pytest.raises(NotImplementedError, match="first-order"):
        torch.func.grad(slope, tuple(range(len(floats))))(*floats)


@every_op
def test_forward_mode_raises_in_jax(rng, name):
    function, make = DIFFERENTIABLE[name]
    first, *rest = map(jnp.asarray, make(rng, 96))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: function(xkern.jax, x, *rest), [first], [first])


class Square(torch.nn.Module):
    def forward(self, x):
        return xk.addcmul(x, x, x)


def test_forward_mode_raises_through_every_door():
    x = torch.ones(3, device=DEVICE)
    doors = [
        torch.export.export(Square(), (x,)).module(),
        lambda x: xk.addcmul_(x.clone(), x, x),
        lambda x: xk.addcmul(*[torch.ones(3, device=DEVICE)] * 3, value=x[0]),
        lambda x: xk.all_reduce(x),
    ]
    for function in doors:
        with pytest.raises(NotImplementedError, match="xkern has"):
            torch.func.jvp(function, (x,), (x,))
    with pytest.raises((NotImplementedError, RuntimeError), match="xkern has"):
        torch.compile(lambda x: torch.func.jvp(Square(), (x,), (x,)), backend="aot_eager")(x)


def test_forward_mode_passes_an_op_that_it_does_not_reach():
    x = torch.ones(3, device=DEVICE)
    assert torch.func.jvp(lambda y: y * xk.addcmul(x, x, x), (x,), (x,))[1].tolist() == [2] * 3


def _on_ranks(rank, size):
    group = pools.GROUPS[size]
    x = torch.randn(1, 4, 1, 8, generator=torch.Generator().manual_seed(rank)).to(DEVICE)
    ring = functools.partial(xk.ring_attention, group=group, causal=True)
    for function in (lambda x: ring(x, x, x), functools.partial(xk.all_reduce, group=group)):

        def loss(x, function=function):
            return function(x).square().sum()

        torch.testing.assert_close(torch.func.grad(loss)(x), by_autograd(loss, [x])[0])
    return True


def test_grad_of_the_collectives(torch_ranks):
    assert all(torch_ranks.run(2, _on_ranks))
