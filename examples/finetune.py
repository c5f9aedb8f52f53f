"""Long-context fine-tuning: the ranks split each sequence, and FSDP2 reduces int8 gradients.

torchrun --nproc-per-node 2 -m examples.finetune
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import xkern.torch as xk
from examples.common import MODEL, PROSE, start_torch_rank

parser = argparse.ArgumentParser()
parser.add_argument("--tokens", type=int, default=1024)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--tiny", action="store_true", help="a small random Llama over bytes; downloads nothing")
arguments = parser.parse_args()

device = start_torch_rank()
torch.manual_seed(0)
if arguments.tiny:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    model, ids = AutoModelForCausalLM.from_config(config), list(PROSE.encode())
else:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(MODEL)(PROSE, truncation=True, max_length=arguments.tokens).input_ids
tokens = torch.tensor([ids[: arguments.tokens]], device=device)

xk.SequenceParallel().enable(model)
mesh = init_device_mesh(device, (dist.get_world_size(),))
precision = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh, mp_policy=precision)
xk.enable_quantized_fsdp(model, "int8")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 if arguments.tiny else 5e-5)

model.train()
for step in range(arguments.steps):
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
dist.destroy_process_group()
