"""A PyTorch program without a process group."""

import os

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import xkern.torch as xk
from tests.release.models import STORED, EveryOp, every_op_inputs, numbers
from xkern import DensityObserver

expected = torch.load(STORED / "every_op.pt")
assert_close(EveryOp()(*every_op_inputs()), expected)
assert_close(torch.export.load(STORED / "every_op.pt2").module()(*every_op_inputs()), expected)

q, k, v = qkv = [numbers(1, 12, 2, 8, seed=seed).requires_grad_() for seed in range(3)]
stock = scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)
assert_close(*(torch.autograd.grad(out.square().sum(), qkv) for out in (xk.attention(q, k, v), stock)))

weight = xk.RingAttnWeight()
assert_close(weight.apply(q[0], k[0], v[0], img_qkv_len=8, cu_seqlens_qkv=[0, 12]), stock[0].flatten(1))
assert_close(weight.apply(q[0], k[0], v[0], 8, torch.tensor([0, 12]), None, None), stock[0].flatten(1))
out, lse = weight.update_out_and_lse(None, None, *weight.ring_attn_sub(q, k[:, :5], v[:, :5]))
assert_close(weight.update_out_and_lse(out, lse, *weight.ring_attn_sub(q, k[:, 5:], v[:, 5:]))[0], stock)

x = torch.ones(3)
assert xk.addcmul_(x, x, x, value=2) is x and xk.addcmul(x, x, x, out=x).tolist() == [12] * 3

DensityObserver.enable()
DensityObserver.set_mode("first")
DensityObserver.set_mode(name="second")
assert DensityObserver.record(3, torch.eye(3, dtype=torch.bool)[None, None]) == 0.5
assert (DensityObserver.get_min_density(), DensityObserver.get_summary()["mode"]) == ((3, 0.5), "second")

os.environ["XKERN_BACKEND"] = "cudnn"
with pytest.raises(ValueError, match="cudnn"):
    xk.attention(q, k, v)
assert_close(xk.attention(q, k, v, backend="portable"), stock)
