"""The models behind the stored files, and the way to start two ranks."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import xkern.torch as xk

STORED = Path(__file__).parent / "stored"
FORMATS = ("int8", "e4m3", "e5m2", "hif8", "int4", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4")


def numbers(*shape, seed=0):
    """The same on every machine and in every version of PyTorch."""
    index = torch.arange(torch.Size(shape).numel()) + 1000 * seed
    return ((index * index * 31 + index * 17) % 257 - 128).view(shape) / 64


class EveryOp(torch.nn.Module):
    def forward(self, q, x, bounds):
        out, lse = xk.attention(q, q, q, causal=True, window=(20, 0), softcap=9.0, return_lse=True)
        mask = xk.estimate_block_mask(q, q, block_size=64)
        return (
            xk.lse_merge(out, lse, q, lse + 1)[0],
            xk.lse_merge_many(torch.stack([out, q]), torch.stack([lse, lse + 1]))[0],
            xk.addcmul(x, x[:1], x, value=0.5),
            xk.mean_pool(x, bounds, 40, kernel_size=8, stride=4),
            xk.dequantize(*xk.quantize(x, "mxfp4"), "mxfp4"),
            xk.block_density(mask)[0],
            xk.ring_flash_attn_varlen_func(q[0], q[0], q[0], bounds, 40, causal=True),
        )


class Collectives(torch.nn.Module):
    def forward(self, q, x):
        return (
            xk.ring_attention(q, q, q, layout="zigzag", causal=True),
            xk.all_reduce(x, op="mean"),
            xk.reduce_scatter(x, "e4m3"),
            xk.quant_reduce_scatter(*xk.quantize(x), "int8"),
        )


def every_op_inputs():
    return numbers(1, 64, 1, 8), numbers(64, 32), torch.tensor([0, 24, 64])


def collective_inputs(rank):
    return numbers(1, 8, 1, 8, seed=rank), numbers(2, 128, seed=rank)


def with_feedback(kind):
    """A wrapped model, its error feedback, and a function that returns this rank's next gradients."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = numbers(*parameter.shape, seed=seed)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
        feedback = xk.enable_quantized_ddp(model, "int4", error_feedback=True)
    else:
        for module in (model[0], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        feedback = xk.enable_quantized_fsdp(model, "int4", error_feedback=True)

    def step():
        model.zero_grad()
        model(numbers(3, 8, seed=dist.get_rank())).square().sum().backward()
        return torch.cat([(x.grad if kind == "ddp" else x.grad.full_tensor()).flatten() for x in model.parameters()])

    return feedback, step


def _rank(rank, function, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), timedelta(seconds=120), 2, rank)
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(function):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (function, folder), 2, start_method="fork")
