"""One denoising step of a Wan transformer with random weights.

python -m benchmarks.video   the error that `wire` and `sparse` make in one block, on the CPU
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import xkern.torch as xk
from benchmarks.row import BEST_PEER, TORCH, Candidate, Row, in_torch

SECTION = "Video"
_BACKENDS = {"stock, on cuDNN": SDPBackend.CUDNN_ATTENTION, "stock, on flash SDPA": SDPBackend.FLASH_ATTENTION}


def _wan(layers: int, latents: tuple[int, int, int], **sizes: int) -> tuple[Any, dict[str, Any]]:
    """Wan 14B's width, unless `sizes` say otherwise."""
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    inputs = {"hidden_states": torch.randn(1, 16, *latents), "encoder_hidden_states": torch.randn(1, 512, 4096)}
    return WanTransformer3DModel(num_layers=layers, **sizes).requires_grad_(False), inputs | {
        "timestep": torch.tensor([500])
    }


def rows() -> Iterator[Row]:
    def inputs() -> Any:
        with torch.device("cuda"):
            stock, given = _wan(2, (21, 90, 160))
        given = {name: x.bfloat16() if x.is_floating_point() else x for name, x in given.items()}
        return xk.enable_kernels(copy.deepcopy(stock.bfloat16())), stock, given

    def on(backend: SDPBackend) -> Candidate:
        def step(_: Any, stock: Any, given: Any) -> torch.Tensor:
            with sdpa_kernel(backend):
                return stock(**given).sample

        return in_torch(step)

    candidates = {TORCH: in_torch(lambda ours, _, given: ours(**given).sample)}
    candidates |= {name: on(backend) for name, backend in _BACKENDS.items()}
    name, passes = "two layers of Wan 14B at 720p, after `enable_kernels`", {"forward": (0, (BEST_PEER, 1.17))}
    yield Row(SECTION, name, inputs, candidates, "stock, on cuDNN", passes, calls=1, tolerance=0.03, heavy=True)


if __name__ == "__main__":
    model, given = _wan(1, (4, 64, 64), num_attention_heads=12, ffn_dim=8960)
    outs: list[torch.Tensor] = []
    for module in (model.blocks[0].attn1, model.blocks[0]):
        module.register_forward_hook(lambda _module, _args, out: outs.append(out))
    model(**given)
    for wire, sparse in (("int8", None), (None, {"threshold": 0.9})):
        xk.SequenceParallel(wire=wire).enable(model, sparse=sparse)(**given)
        attention, block = ((x - stock).norm() / stock.norm() for x, stock in zip(outs[-2:], outs, strict=False))
        print(f"wire {wire}, sparse {sparse}: self-attention {attention:.0e}, block {block:.0e}")
