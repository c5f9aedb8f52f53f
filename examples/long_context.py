"""Training on very long sequences, with every saving of docs/transformers.md switched on.

torchrun --nproc-per-node 8 -m examples.long_context --model Qwen/Qwen3-8B --tokens 1048576
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import xkern.torch as xk
from examples.common import MODEL, PROSE, start_torch_rank

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=MODEL)
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--group-size", type=int, help="the ranks that share a sequence; left out, all")
parser.add_argument("--mlp-tile", type=int, default=16384)
arguments = parser.parse_args()

device = start_torch_rank()
on_gpu, world = device == "cuda", dist.get_world_size()
sp = xk.SequenceParallel(dist.new_subgroups(arguments.group_size or world)[0])

model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
model.gradient_checkpointing_enable(offload=on_gpu)  # the checkpoints wait in the host's memory
sp.enable(model, mlp_tile=arguments.mlp_tile, keep_attention=True)
mesh, precision = init_device_mesh(device, (world,)), MixedPrecisionPolicy(torch.bfloat16 if on_gpu else None)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh, mp_policy=precision)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

text = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(PROSE).input_ids)
rows = text[torch.arange(arguments.steps * world * arguments.tokens) % len(text)].view(-1, arguments.tokens)
loader = torch.utils.data.DataLoader(rows, sampler=sp.sampler(rows))  # a group's ranks get the same rows

for step, batch in zip(range(arguments.steps), loader, strict=False):
    ids = batch.to(device)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
dist.destroy_process_group()
