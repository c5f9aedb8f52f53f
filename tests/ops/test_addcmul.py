import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xkern.jax
import xkern.torch
from tests.fronts import FLOATS, JAX, TORCH, to_numpy, to_torch
from tests.machine import DEVICE
from tests.oracles import assert_rounded_once, assert_same_bits, normal, wide

TOLERANCES = {"float16": (1e-3, 1e-2), "bfloat16": (5e-3, 5e-2), "float32": (1e-5, 1e-5)}


def check(operands, value, grad, out, gradients):
    leaves = [torch.tensor(wide(x), requires_grad=True) for x in operands]
    exact = leaves[0] + value * leaves[1] * leaves[2]
    assert_rounded_once(out, exact.detach().numpy(), grad.dtype.name, 16)
    for ours, truth, x in zip(
        gradients, torch.autograd.grad(exact, leaves, torch.tensor(wide(grad))), operands, strict=True
    ):
        assert_rounded_once(ours, truth.numpy(), x.dtype.name, 8 * np.sqrt(grad.size / max(x.size, 1)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "row_stride"),
    [((3, 3), 3), ((32, 512), 512), ((32, 512), 1024), ((16, 32, 64), 64), ((8, 1, 1024), 1024)],
)
def test_infinicore_matrix(rng, shape, row_stride, dtype):
    arrays = [normal(rng, (*shape[:-1], row_stride), dtype) for _ in range(3)]
    atol, rtol = TOLERANCES[dtype]
    for value in (1, 0.5, -2):
        a, b, c = (to_torch(x)[..., : shape[-1]] for x in arrays)
        expected = wide(to_numpy(torch.addcmul(a, b, c, value=value)))
        options = {"value": value, "backend": "triton"}
        ours = to_numpy(xkern.torch.addcmul(a, b, c, **options))
        np.testing.assert_allclose(wide(ours), expected, rtol, atol)
        assert_same_bits(JAX("addcmul", *(x[..., : shape[-1]] for x in arrays), **options), ours)
        assert_same_bits(to_numpy(xkern.torch.addcmul_(a, b, c, **options)), ours)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 1, 40), (2, 70, 40), (2, 1, 40)],
        [(2, 70, 300), (2, 70, 1), (300,)],
        [(), (5, 1), (1, 7)],
        [(3, 1, 1), (3, 50, 9), (1, 50, 1)],
        [(1500,), (1500,), (1500,)],
        [(), (), ()],
        [(0, 3), (1, 3), (3,)],
        [(2, 1, 2, 1, 2, 1), (1, 3, 1, 3, 1, 8), (2, 3, 1, 1, 2, 8)],
    ],
    ids=str,
)
def test_broadcasts(front, backend, rng, shapes):
    operands = [normal(rng, shape, "bfloat16") for shape in shapes]
    grad = normal(rng, np.broadcast_shapes(*shapes), "bfloat16")
    results = front("addcmul", *operands, value=-0.75, grads=grad, backend=backend)
    check(operands, -0.75, grad, *results)
    if backend == "triton" and front is JAX:
        assert_same_bits(results[0], TORCH("addcmul", *operands, value=-0.75, backend=backend))


@given(data=st.data())
def test_any_strides(backend, data):
    rng = np.random.default_rng(0)
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 17, 72]), max_size=5).filter(lambda s: np.prod(s) < 9000))

    def view(may_broadcast, dtype):
        sizes = [1 if may_broadcast and data.draw(st.integers(0, 3)) == 0 else size for size in shape]
        order, step = data.draw(st.permutations(range(len(shape)))), data.draw(st.sampled_from([1, 1, 2]))
        whole = to_torch(normal(rng, [sizes[axis] * step for axis in order], dtype))
        x = whole[(slice(None, None, step),) * len(shape)].permute(*np.argsort(order).tolist() or [[]])
        return x.expand(shape) if data.draw(st.booleans()) else x

    operands = [view(n != 1, data.draw(st.sampled_from(FLOATS)) if n else "float32").requires_grad_() for n in range(3)]
    grad = view(True, "float32").expand(shape)
    out = xkern.torch.addcmul(*operands, value=1.5, backend=backend)
    gradients = torch.autograd.grad(out, operands, grad)
    check(list(map(to_numpy, operands)), 1.5, to_numpy(grad), to_numpy(out), list(map(to_numpy, gradients)))
    with torch.no_grad():
        assert torch.equal(xkern.torch.addcmul(*operands, value=1.5, out=view(False, "float32"), backend=backend), out)


def test_one_rounding(front, backend):
    operands = [np.array([x], "bfloat16") for x in (-1.015625, 1.0078125, 1.0078125)]
    assert front("addcmul", *operands, backend=backend).item() == 2.0**-14


def test_first_operand_broadcasts(front, backend):
    ones = [np.ones(shape, np.float32) for shape in ((1, 3), (2, 3), (2, 3))]
    np.testing.assert_array_equal(front("addcmul", *ones, backend=backend), np.full((2, 3), 2.0))


def test_jit_keeps_its_input(backend):
    result, x = jax.jit(lambda x: (xkern.jax.addcmul(x, x, x, backend=backend), x))(jnp.ones(1))
    assert (result.item(), x.item()) == (2, 1)


def test_float64(front, backend, rng):
    a, b, c = (normal(rng, shape, "float64") for shape in ((9, 1), (9, 7), (7,)))
    with jax.enable_x64():
        out, gradients = front("addcmul", a, b, c, value=0.1, grads=b, backend=backend)
    np.testing.assert_allclose(out, a + 0.1 * b * c, rtol=0, atol=1e-15)
    np.testing.assert_allclose(gradients[2], (0.1 * b * b).sum(0), rtol=1e-15)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("int32",) * 3,
        ("int8", "int32", "uint8"),
        ("int32", "float16", "bool"),
        ("complex64", "float32", "int32"),
        ("float16", "bfloat16", "float16"),
    ],
)
@pytest.mark.parametrize("scalar", [None, 0, 2])
def test_types_promote_by_the_frameworks_rule(front, dtypes, scalar):
    operands = [np.full(() if n == scalar else (3,), n + 5).astype(dtype) for n, dtype in enumerate(dtypes)]
    a, b, c = map(front.array, operands)
    expected = torch.addcmul(a, b, c, value=3) if front is TORCH else (a + 3 * (b * c)).astype(jnp.result_type(a, b, c))
    assert_same_bits(front("addcmul", *operands, value=3), to_numpy(expected))


def test_out_may_be_an_input_or_another_dtype(backend, rng):
    a, b, c = (to_torch(normal(rng, (5, 40), "float16")) for _ in range(3))
    expected = xkern.torch.addcmul(a, b, c, backend=backend)
    assert torch.equal(xkern.torch.addcmul(a, b, c, out=a.float(), backend=backend), expected.float())
    assert xkern.torch.addcmul(a, b, c, out=c, backend=backend) is c
    assert torch.equal(c, expected) and c._version == 1


def test_bad_destinations_raise_and_stay_untouched(backend):
    x = torch.arange(12.0, device=DEVICE)
    with pytest.raises(ValueError, match="input overlaps tensor1 in part"):
        xkern.torch.addcmul_(x[1:], x[:-1], x[1:], backend=backend)
    with pytest.raises(ValueError, match="out is an expanded view"):
        xkern.torch.addcmul(x, x, x, out=x[:1].expand(12), backend=backend)
    with pytest.raises(ValueError, match=r"input has shape \(1,\); it must be \(12,\)"):
        xkern.torch.addcmul_(x[:1], x, x, backend=backend)
    with pytest.raises(TypeError, match="out has dtype int64"):
        xkern.torch.addcmul(x, x, x, out=x.long(), backend=backend)
    assert x.tolist() == list(range(12))


def test_interleaved_views_read_the_old_values(backend, rng):
    x = to_torch(normal(rng, (60, 50)))
    expected = xkern.torch.addcmul(x[:, 1:], x[:, :-1], x[:, 1:], backend=backend)
    assert torch.equal(xkern.torch.addcmul_(x[:, 1:], x[:, :-1], x[:, 1:], backend=backend), expected)


def test_in_place_has_gradients(backend):
    x = torch.tensor([2.0, 3.0], device=DEVICE, requires_grad=True)
    y = x * 1
    xkern.torch.addcmul_(y, y, y, backend=backend).sum().backward()
    assert x.grad.tolist() == [5, 7]
