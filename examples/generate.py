"""Asks SmolLM2 for a number hidden in a long prompt, with the prompt and the cache split over the ranks.

torchrun --nproc-per-node 2 -m examples.generate --threshold 0.95
"""

import argparse

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import xkern.torch as xk
from examples.common import MODEL, PROSE, start_torch_rank
from xkern import DensityObserver

parser = argparse.ArgumentParser()
parser.add_argument("--tokens", type=int, default=1024)
parser.add_argument("--new-tokens", type=int, default=8)
parser.add_argument("--threshold", type=float, help="makes the prefill block-sparse")
arguments = parser.parse_args()

device = start_torch_rank()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
sparse = None if arguments.threshold is None else {"threshold": arguments.threshold, "block_size": 64}
xk.SequenceParallel().enable(model.to(device), sparse=sparse)
DensityObserver.enable()

text = tokenizer.decode(tokenizer(PROSE, truncation=True, max_length=arguments.tokens).input_ids)
prompt = tokenizer(f"The secret number is 7391.\n\n{text}\n\nThe secret number is", return_tensors="pt").to(device)
tokens = model.generate(**prompt, max_new_tokens=arguments.new_tokens, do_sample=False)
if dist.get_rank() == 0:
    print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]))
    if sparse:
        print(f"density {DensityObserver.get_overall_density():.2f}")
dist.destroy_process_group()
