import pytest
import torch
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention

import xkern.torch as xk
from tests.machine import DEVICE, GPU
from torch_api.dropins.flash_impl import Activation

# The shapes of the query, the key and the value; a mask's shape and dtype; keywords.
CASES = {
    "causal, more keys": ([(2, 2, 5, 8), (2, 2, 9, 8), (2, 2, 9, 4)], None, {"is_causal": True}),
    "causal, more queries": ([(2, 2, 9, 8), (2, 2, 5, 8), (2, 2, 5, 8)], None, {"is_causal": True, "scale": 0.2}),
    "one causal query": ([(1, 2, 1, 8), (1, 2, 5, 8), (1, 2, 5, 8)], None, {"is_causal": True}),
    "no leading axes": ([(5, 8), (7, 8), (7, 8)], ((5, 7), torch.bool), {}),
    "one leading axis": ([(3, 5, 8), (3, 7, 8), (3, 7, 8)], ((3, 1, 7), torch.float32), {}),
    "three that broadcast": ([(2, 3, 2, 5, 8), (3, 1, 7, 8), (2, 1, 2, 7, 8)], ((3, 1, 5, 7), torch.float32), {}),
    "one query head": ([(2, 1, 5, 8), (2, 3, 7, 8), (1, 3, 7, 8)], None, {}),
    "groups of two sizes": ([(2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)], None, {"enable_gqa": True}),
    "a mask of keys": ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], ((2, 1, 1, 7), torch.bool), {"enable_gqa": True}),
    "no keys": ([(2, 2, 5, 8), (2, 2, 0, 8), (2, 2, 0, 8)], None, {}),
}


def arrays(shapes, mask=None, dtype=torch.float32):
    torch.manual_seed(0)
    made = [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in shapes]
    if mask is None:
        return made
    values = torch.randn(mask[0]).to(DEVICE)
    return [*made, values > -0.5 if mask[1] == torch.bool else values.requires_grad_()]


def with_gradients(function, given, **keywords):
    out = function(*given, **keywords)
    return out, *torch.autograd.grad(out.square().sum(), [x for x in given if x.requires_grad])


def in_fp64(given, **keywords):
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        wide = [x.double() if x.is_floating_point() else x for x in given]
        return with_gradients(scaled_dot_product_attention, wide, **keywords)


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_the_originals(case, backend, monkeypatch):
    monkeypatch.setenv("XKERN_BACKEND", backend)
    given, keywords = arrays(*CASES[case][:2]), CASES[case][2]
    ours = with_gradients(xk.scaled_dot_product_attention, given, **keywords)
    torch.testing.assert_close(ours, in_fp64(given, **keywords), check_dtype=False, atol=2e-5, rtol=1e-5)
    assert ours[0].is_contiguous()


@pytest.mark.parametrize("case", ["causal, more keys", "three that broadcast", "a mask of keys"])
def test_it_compiles(case):
    given, keywords = arrays(*CASES[case][:2]), CASES[case][2]
    compiled = torch.compile(xk.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        *(with_gradients(f, given, **keywords) for f in (compiled, xk.scaled_dot_product_attention))
    )


@pytest.mark.parametrize(("name", "diagonal"), [("causal_lower_right", 4), ("causal_upper_left", 0)])
def test_pytorchs_causal_biases(name, diagonal):
    from torch.nn.attention import bias

    given, mask = arrays(CASES["causal, more keys"][0]), torch.ones(5, 9, dtype=torch.bool, device=DEVICE)
    out = xk.scaled_dot_product_attention(*given, getattr(bias, name)(5, 9))
    torch.testing.assert_close(out, in_fp64([*given, mask.tril(diagonal)])[0].float())


def test_errors_name_the_argument():
    q, k = arrays([(2, 4, 5, 8), (2, 2, 5, 8)])
    for name, given in {
        "enable_gqa": (q, k, k),
        "query has dtype float64": (q.double(),) * 3,
        "attn_mask has shape": (q, q, q, q[..., :4]),
        "attn_mask has dtype": (q, q, q, q[..., :5].long()),
        "key has shape": (q, torch.cat([q, q[:1]]), q),
    }.items():
        with pytest.raises((TypeError, ValueError), match=name):
            xk.scaled_dot_product_attention(*given)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_behind_pytorchs_flash_attention_op(dropout):
    """On a CPU, the same functions stand behind the op that only GPUs have."""
    assert "xkern" in attention.list_flash_attention_impls() and attention.current_flash_attention_impl() is None
    given = arrays([(2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 8)], dtype=torch.bfloat16)

    def own(*qkv):
        return xk.attention(*(x.transpose(1, 2) for x in qkv), causal=True, dropout=dropout).transpose(1, 2)

    def op(*qkv):
        return torch.ops.aten._scaled_dot_product_flash_attention(*qkv, dropout, True)[0]

    activation = Activation("CUDA" if GPU else "CPU")
    try:
        ours, expected = (torch.manual_seed(1) and with_gradients(f, given) for f in (op, own))
    finally:
        activation.remove()
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)
    assert all(x.is_contiguous() for x in ours)
    if not GPU:
        with pytest.raises(NotImplementedError):
            op(*given)


@pytest.mark.gpu
def test_once_activated_it_serves_sdpa(caplog):
    given = arrays([(2, 4, 300, 64)] * 3, dtype=torch.bfloat16)
    attention.activate_flash_attention_impl("xkern")
    try:
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION), caplog.at_level("DEBUG", "xkern"):
            ours = with_gradients(scaled_dot_product_attention, given, is_causal=True)
    finally:
        attention.restore_flash_attention_impl()
    assert caplog.messages.count("backend triton") == 2
    torch.testing.assert_close(ours, with_gradients(xk.scaled_dot_product_attention, given, is_causal=True))
