"""One rank's memory and time in a training step of millions of tokens, in bf16 with checkpointing.

python -m benchmarks.long_context [WORD ...]    renews the rows whose name holds one of the words, or all
"""

import argparse
import gc
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import xkern.torch as xk
from benchmarks import results
from benchmarks.fake_world import among

_HEADS = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_MODELS = {
    "Llama-8B": {"model_type": "llama", "vocab_size": 128256, "intermediate_size": 14336, **_HEADS},
    "Qwen3-8B": {"model_type": "qwen3", "vocab_size": 151936, "intermediate_size": 12288, **_HEADS},
}
_DOCUMENT, _TILE = 2048, 16384


class Step(NamedTuple):
    model: str
    layers: int
    tokens: int
    ranks: int
    options: tuple[str, ...] = ()  # "packed" documents take far less time than one sequence, and no less memory

    @property
    def name(self) -> str:
        return ", ".join((self.model, f"{self.layers} layers, {self.tokens} tokens, {self.ranks} ranks", *self.options))


_THRIFTY = ("offload", "mlp_tile")
STEPS = [
    *(Step("Llama-8B", 2, 16384 * ranks, ranks) for ranks in (1, 8, 32, 64, 128)),
    Step("Llama-8B", 2, 16384 * 1280, 1280, ("packed",)),
    Step("Qwen3-8B", 2, 2**20, 8, ("packed",)),
    *(Step("Qwen3-8B", layers, 2**20, 8, (*_THRIFTY, "packed")) for layers in (2, 8)),
    *(Step("Qwen3-8B", layers, 2**20, 8, (*_THRIFTY, "keep_attention")) for layers in (1, 2)),
    *(Step("Llama-8B", layers, 2**22, 8, (*_THRIFTY, "packed")) for layers in (2, 4)),
]


def _model(step: Step, device: str) -> Any:
    sizes = {"num_hidden_layers": step.layers, "max_position_embeddings": step.tokens, **_MODELS[step.model]}
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**sizes), dtype=torch.bfloat16
        )
    model.train().gradient_checkpointing_enable(offload="offload" in step.options)
    for x in model.parameters():
        x.grad = torch.zeros_like(x)
    tile = _TILE if "mlp_tile" in step.options else None
    return xk.SequenceParallel().enable(model, keep_attention="keep_attention" in step.options, mlp_tile=tile)


def _run(model: Any, step: Step) -> float:
    is_packed = "packed" in step.options
    ids = torch.randint(model.config.vocab_size, (1, step.tokens), device=model.device)
    positions = torch.arange(step.tokens, device=model.device)[None] % (_DOCUMENT if is_packed else step.tokens)
    start = time.perf_counter()
    (loss := model(ids, position_ids=positions, labels=ids, use_cache=False).loss).backward()
    if not loss.isfinite() or not model.lm_head.weight.grad.isfinite().all():  # which waits for the backward pass
        raise ArithmeticError(f"{step.name} is not finite")
    return time.perf_counter() - start


def measure(step: Step, device: str = "cuda") -> dict[str, Any]:
    """A step that is timed comes after one that compiles, probes and pins the host's memory."""
    with among(step.ranks, device):
        model, is_timed = _model(step, device), "keep_attention" in step.options
        if is_timed:
            _run(model, step)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["active_bytes.all.current"]  # freed ones count until they can be reused
        seconds = _run(model, step)
        found = step._asdict() | {"bytes": torch.cuda.memory_stats()["active_bytes.all.peak"] - before}
        return found | {"seconds": round(seconds, 3)} if is_timed else found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--out", type=Path, default=results.LONG_CONTEXT)
    arguments = parser.parse_args()
    rows = results.load(arguments.out) if arguments.out.exists() and arguments.words else {}
    for chosen in (x for x in STEPS if not arguments.words or any(word in x.name for word in arguments.words)):
        rows[chosen.name] = measure(chosen) | {"gpu": torch.cuda.get_device_name()}
        print(rows[chosen.name], flush=True)
        results.save({x.name: rows[x.name] for x in STEPS if x.name in rows}, arguments.out)
        gc.collect()
        torch.cuda.empty_cache()
