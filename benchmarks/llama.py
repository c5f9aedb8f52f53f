"""A training step of a Llama of 1.1B parameters, enabled and stock, in bf16 with checkpointing.

python -m benchmarks.llama                        its time on one GPU, against each SDPA backend
torchrun --nproc-per-node 4 -m benchmarks.llama   a rank's peak memory, against that of one GPU
"""

import argparse
import copy
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

import xkern.torch as xk
from benchmarks.row import TORCH, Candidate, Row, in_torch
from examples.common import start_torch_rank

SECTION, STOCK = "An enabled Llama-1B on one rank", "stock, on flash SDPA"
WITH_KERNELS = "Llama-1B after `enable_kernels`"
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


def _llama(layers: int = 22, tokens: int = 32768, device: str = "cuda") -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=tokens, **_SIZES)
    with torch.device(device):
        llama = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    llama.gradient_checkpointing_enable()
    return llama.train()


def rows() -> Iterator[Row]:
    """Where the host's time counts."""

    def train(lengths: Iterator[int], model: Any, ids: Any) -> Any:
        row = ids[:, : next(lengths)]
        model.zero_grad(set_to_none=False)
        (loss := model(input_ids=row, labels=row, use_cache=False).loss).backward()
        return loss

    def generate(model: Any, ids: Any) -> Any:
        """The logits of the first new token, since a random model's later ones turn on the last bit."""
        options = {"do_sample": False, "min_new_tokens": 64, "max_new_tokens": 64, "pad_token_id": 0}
        options |= {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True, "output_logits": True}
        return model.generate(ids, **options).logits[0]

    for name, work, turns in (
        ("a step of 2,048 tokens", lambda: functools.partial(train, itertools.repeat(2048)), 4),
        ("a step of a new length near 2,048", lambda: functools.partial(train, itertools.count(2030)), 4),
        ("`generate`, 64 tokens after 4,096", lambda: generate, 3),
    ):
        candidates = {TORCH: _on_flash(work(), 0), STOCK: _on_flash(work(), 1)}
        inputs, passes = functools.partial(_models, "step" in name), {"forward": (0, (STOCK, 1.0))}
        yield Row(SECTION, name, inputs, candidates, STOCK, passes, calls=1, turns=turns, tolerance=0.05, heavy=True)
    for tokens, target, turns in ((2048, 1.0, 4), (32768, 1.12, 1)):
        step = functools.partial(train, itertools.repeat(tokens))
        candidates = {TORCH: in_torch(lambda *x, step=step: step(x[0], x[2]))}
        candidates["stock"] = in_torch(lambda *x, step=step: step(x[1], x[2]))
        name, passes = f"a step of {tokens:,} tokens", {"forward": (0, ("stock", target))}
        inputs = functools.partial(_models, True, xk.enable_kernels, tokens)
        yield Row(
            WITH_KERNELS, name, inputs, candidates, "stock", passes, calls=1, turns=turns, tolerance=0.05, heavy=True
        )


def _models(training: bool, enable: Any = None, tokens: int = 4096) -> tuple[Any, Any, Any]:
    stock, enable = _llama().train(training), enable or xk.SequenceParallel().enable
    return enable(copy.deepcopy(stock)), stock, torch.randint(32000, (1, tokens), device="cuda")


def _on_flash(work: Callable[..., Any], model: int) -> Candidate:
    def run(*inputs: Any) -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return work(inputs[model], inputs[2])

    return in_torch(run)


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
    llama = _llama(arguments.layers, arguments.tokens, arguments.device)
    inputs = _batches(arguments.tokens, arguments.device)
    memory(llama, inputs["plain"]) if on_ranks else speed(llama, inputs)
