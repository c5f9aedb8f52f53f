"""The error that each `wire` format adds to attention over a real model's activations."""

import torch

import xkern.torch
from tests import capture
from xkern.parallel.wire import WIRE_FORMATS


def errors() -> dict[str, dict[str, float]]:
    """Relative, in the L2 norm, against fp32 attention over the same bf16 inputs."""
    found: dict[str, dict[str, float]] = {str(wire): {} for wire in (None, *WIRE_FORMATS)}
    for layer in capture.LAYERS:
        qkv = [torch.from_numpy(x).to("cuda", torch.bfloat16) for x in capture.load(layer)]
        grad = torch.randn(qkv[0].shape, generator=torch.Generator().manual_seed(0)).to(qkv[0])
        exact = _both_ways([x.float() for x in qkv], grad.float(), backend="portable")
        for wire in (None, *WIRE_FORMATS):
            for name, ours in _both_ways(qkv, grad, wire=wire).items():
                error = (ours - exact[name]).norm() / exact[name].norm()
                found[str(wire)][f"layer {layer}, {name}"] = round(float(error), 5)
    return found


def _both_ways(qkv: list[torch.Tensor], grad: torch.Tensor, **options: str | None) -> dict[str, torch.Tensor]:
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = xkern.torch.parallel_attention(*leaves, causal=True, **options)
    return {"output": out.detach(), "dK": torch.autograd.grad(out, leaves, grad)[1]}
