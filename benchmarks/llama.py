"""A training step of a Llama of 1.1B parameters, enabled and stock, in bf16 with checkpointing.

python -m benchmarks.llama                        its time on one GPU, against each SDPA backend
torchrun --nproc-per-node 4 -m benchmarks.llama   a rank's peak memory, against that of one GPU
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

import xkern.torch as xk
from examples.common import start_torch_rank

_SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_REPEATS = 3


def _batches(tokens: int, device: str) -> dict[str, dict[str, Any]]:
    ids = torch.randint(32000, (1, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    lengths = np.ceil(np.random.default_rng(0).lognormal(np.log(tokens / 16), 1, 256)).astype(int)
    positions = torch.cat([torch.arange(n) for n in lengths])[None, :tokens].to(device)
    plain = {"input_ids": ids, "labels": ids, "use_cache": False}
    return {"plain": plain, "packed": plain | {"position_ids": positions}}


def _step(model: Any, batch: dict[str, Any]) -> Callable[[], float]:
    def step() -> float:
        model.zero_grad(set_to_none=False)
        (loss := model(**batch).loss).backward()
        return loss.item()  # which waits for the backward pass too

    return step


def _seconds(step: Callable[[], float], *backend: SDPBackend) -> float:
    with sdpa_kernel(list(backend or _BACKENDS)):
        start = time.perf_counter()
        step()
        return time.perf_counter() - start


def _peak_bytes(step: Callable[[], float]) -> int:
    """Beyond the weights and their gradients."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()  # the ranks may share a GPU
    return peak


def speed(model: Any, batches: dict[str, dict[str, Any]]) -> None:
    enabled = xk.SequenceParallel().enable(copy.deepcopy(model))
    for name, batch in batches.items():
        ours, stock, peers = _step(enabled, batch), _step(model, batch), {}
        np.testing.assert_allclose(ours(), stock(), rtol=0.01)
        for backend in _BACKENDS:
            try:
                peers[backend] = min(_seconds(stock, backend) for _ in range(2))
                print(f"{name}: {backend.name} {peers[backend]:.3f} s")
            except RuntimeError as error:
                print(f"{name}: {backend.name} cannot run it: {str(error)[:60]}")
        fastest = min(peers, key=peers.__getitem__)
        turns = [(_seconds(ours), _seconds(stock, fastest)) for _ in range(_REPEATS)]
        mine, theirs = map(statistics.median, zip(*turns, strict=True))
        print(f"{name}, in turns: xkern {mine:.3f} s, {fastest.name} {theirs:.3f} s; speed {theirs / mine:.2f}")


def memory(model: Any, batch: dict[str, Any]) -> None:
    whole = _peak_bytes(_step(model, batch)) if dist.get_rank() == 0 else 0
    dist.barrier()
    peak = torch.tensor(_peak_bytes(_step(xk.SequenceParallel().enable(model), batch)), device="cuda")
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if whole:
        print(f"a rank {peak.item() / 2**30:.2f} GiB, one GPU {whole / 2**30:.2f} GiB; share {peak.item() / whole:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    if on_ranks := "LOCAL_RANK" in os.environ:
        start_torch_rank()
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=arguments.layers, max_position_embeddings=arguments.tokens, **_SIZES)
    with torch.device(arguments.device):
        llama = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    llama.gradient_checkpointing_enable()
    inputs = _batches(arguments.tokens, arguments.device)
    memory(llama, inputs["plain"]) if on_ranks else speed(llama, inputs)
