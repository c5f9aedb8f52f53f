"""Fine-tunes SmolLM2 through `Trainer`, with each sequence split over all ranks.

torchrun --nproc-per-node 2 -m examples.trainer
"""

import argparse

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import xkern.torch as xk
from examples.common import MODEL, PROSE, start_torch_rank

parser = argparse.ArgumentParser()
parser.add_argument("--tokens", type=int, default=512)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="finetuned")
arguments = parser.parse_args()

on_gpu = start_torch_rank() == "cuda"
rows = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(PROSE).input_ids).split(arguments.tokens)
settings = TrainingArguments(
    arguments.output,
    per_device_train_batch_size=1,  # for each group of ranks
    max_steps=arguments.steps,
    logging_steps=1,
    save_strategy="no",
    bf16=on_gpu,
    use_cpu=not on_gpu,
)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
trainer = Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows])

xk.SequenceParallel().enable_trainer(trainer)
trainer.train()
dist.destroy_process_group()
