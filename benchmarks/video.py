"""One denoising step of a Wan or a Flux transformer with random weights, on one GPU and on one rank of several.

python -m benchmarks.video   the error that `wire` and `sparse` make in one block, on the CPU
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import xkern.torch as xk
from benchmarks.fake_world import among
from benchmarks.row import BEST_PEER, TORCH, Candidate, Row, Thunks

SECTION, SPLIT = "Video", "Video over ranks"
_BACKENDS = {"cuDNN": "_native_cudnn", "flash SDPA": "_native_flash"}
_HEAD_PROJECTIONS = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")
Step = tuple[Any, dict[str, Any]]  # a model and its inputs


def wan(layers: int = 2, latents: tuple[int, int, int] = (21, 90, 160), **sizes: int) -> Step:
    """Wan 14B's width at 720p, unless the arguments say otherwise."""
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    inputs = {"hidden_states": torch.randn(1, 16, *latents), "encoder_hidden_states": torch.randn(1, 512, 4096)}
    model = WanTransformer3DModel(num_layers=layers, **sizes)
    return model.requires_grad_(False), inputs | {"timestep": torch.tensor([500])}


def flux(side: int = 64, **sizes: Any) -> Step:
    """A megapixel. Flux has twice as many single blocks as double ones."""
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    inputs = {
        "hidden_states": torch.randn(1, side**2, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(*(torch.arange(float(n)) for n in (1, side, side))),
        "txt_ids": torch.zeros(512, 3),
    }
    return FluxTransformer2DModel(num_layers=2, num_single_layers=4, **sizes).requires_grad_(False), inputs


def on_gpu(make: Callable[[], Step]) -> Step:
    with torch.device("cuda"):
        model, given = make()
    return model.bfloat16(), {name: x.bfloat16() if x.is_floating_point() else x for name, x in given.items()}


@contextlib.contextmanager
def world(device: str = "cuda") -> Iterator[None]:
    """The rows of SPLIT run in it. diffusers' own all-to-all goes through the same group of one as xkern's."""
    from diffusers.models import attention_dispatch

    send = attention_dispatch._all_to_all_single
    with among(8, device) as real, mock.patch.object(attention_dispatch, send.__name__, lambda x, _: send(x, real)):
        yield


def _with_heads_alike(make: Callable[[], Step]) -> Step:
    """A rank gets its own other heads in place of other ranks' tokens. This makes that the same in any order."""
    model, given = make()
    heads = model.config.num_attention_heads
    for name, x in model.named_parameters():
        if any(f".{part}." in name for part in _HEAD_PROJECTIONS):
            x.copy_(torch.cat([x[: len(x) // heads]] * heads))
    return model, given


def _on_backend(backend: str, model: Any) -> Any:
    """`set_attention_backend` would change the default of all models too."""
    for processor in model.attn_processors.values():
        processor._attention_backend = backend
    return model


def _split_by_xkern(ranks: int, model: Any) -> Any:
    return xk.SequenceParallel(dist.new_group(range(ranks))).enable(model)


def _split_by_diffusers(ranks: int, backend: str, model: Any) -> Any:
    """`enable_parallelism`, without its broadcast of a seed."""
    from diffusers import ContextParallelConfig, ParallelConfig

    config = ParallelConfig(context_parallel_config=ContextParallelConfig(ulysses_degree=ranks))
    mesh = DeviceMesh(model.device.type, [list(range(ranks))], mesh_dim_names=("ring", "ulysses"))
    config.setup(0, ranks, model.device, mesh=mesh)
    _on_backend(backend, model)._apply_context_parallel(config)
    return model


def _step(prepare: Callable[..., Any], *first: Any, compiles: bool = False, **fields: Any) -> Candidate:
    """Of `prepare(*first, a copy of the model)`."""

    def bind(inputs: Sequence[Any], _: Any) -> Thunks:
        model = prepare(*first, copy.deepcopy(inputs[0]))
        call = torch.compile(model, dynamic=False) if compiles else model
        return {"forward": lambda: call(**inputs[1], return_dict=False)[0]}

    return Candidate(bind, **fields)


def _row(section: str, name: str, make: Any, candidates: Any, reference: Any, target: float, calls: int = 1) -> Row:
    passes = {"forward": (0, (BEST_PEER, target))}
    return Row(section, name, make, candidates, reference, passes, calls=calls, tolerance=0.03, heavy=calls == 1)


def rows(
    make_wan: Callable[[], Step] = functools.partial(on_gpu, wan),  # noqa: B008
    make_flux: Callable[[], Step] = functools.partial(on_gpu, flux),  # noqa: B008
    backends: dict[str, str] = _BACKENDS,
) -> Iterator[Row]:
    stock = {f"stock, on {name}": _step(_on_backend, x) for name, x in backends.items()}
    name = "two layers of Wan 14B at 720p"
    candidates = {TORCH: _step(xk.enable_kernels), **stock}
    yield _row(SECTION, f"{name}, after `enable_kernels`", make_wan, candidates, next(iter(stock)), 1.17)

    def against_diffusers(name: str, make: Any, ranks: int, target: float, compiles: bool) -> Row:
        peers = {
            f"diffusers' Ulysses, on {peer}": _step(_split_by_diffusers, ranks, x, compiles=compiles)
            for peer, x in backends.items()
        }
        candidates = {TORCH: _step(_split_by_xkern, ranks, compiles=compiles), **peers}
        inputs = functools.partial(_with_heads_alike, make)
        return _row(SPLIT, name, inputs, candidates, next(iter(peers)), target, 10 if compiles else 1)

    yield (split := against_diffusers(f"{name}, a rank of 8", make_wan, 8, 1.2, False))
    candidates = {TORCH: split.candidates[TORCH]}
    candidates |= {f"{peer} / 8": x._replace(expected=None, share=1 / 8) for peer, x in stock.items()}
    yield _row(SPLIT, "the same, against one GPU", split.inputs, candidates, [*split.candidates.values()][1], 1.14)
    yield against_diffusers("six blocks of Flux at a megapixel, a rank of 4, compiled", make_flux, 4, 1.1, True)


if __name__ == "__main__":
    model, given = wan(1, (4, 64, 64), num_attention_heads=12, ffn_dim=8960)
    outs: list[torch.Tensor] = []
    for module in (model.blocks[0].attn1, model.blocks[0]):
        module.register_forward_hook(lambda _module, _args, out: outs.append(out))
    model(**given)
    for wire, sparse in (("int8", None), (None, {"threshold": 0.9})):
        xk.SequenceParallel(wire=wire).enable(model, sparse=sparse)(**given)
        attention, block = ((x - stock).norm() / stock.norm() for x, stock in zip(outs[-2:], outs, strict=False))
        print(f"wire {wire}, sparse {sparse}: self-attention {attention:.0e}, block {block:.0e}")
