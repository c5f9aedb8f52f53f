"""Liger's fused loss, patched in before or after `enable`, runs on this rank's tokens alone."""

import types
from unittest import mock

import pytest
import torch

from tests.hooks.common import assert_stock, build, enable, padded, tokens
from tests.machine import GPU
from tests.sweep_models import loss_and_gradients


def _with_liger(_rank, size, enable_first):
    from liger_kernel.transformers import functional
    from liger_kernel.transformers.model.llama import lce_forward

    def patched(model):
        model.forward = types.MethodType(lce_forward, model)  # as `use_liger_kernel=True` does
        return model

    def without_kernels(hidden, weight, target, *, reduction, **_):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, target, reduction=reduction)

    batch, name = padded(tokens()), "liger_fused_linear_cross_entropy"
    stock = loss_and_gradients(build().train(), batch)
    model = patched(enable(build(), size)) if enable_first else patched(build())
    with mock.patch.object(
        functional, name, side_effect=getattr(functional, name) if GPU else without_kernels
    ) as fused:
        assert_stock(model.train(), batch, size, stock=stock)
        fused.reset_mock()
        model(**batch).loss.backward()
    return sum(len(call.args[0]) for call in fused.call_args_list)


@pytest.mark.parametrize("enable_first", [False, True])
def test_no_rank_computes_anothers_share(torch_ranks, enable_first):
    assert all(12 <= rows < 23 for rows in torch_ranks.run(4, _with_liger, enable_first))
