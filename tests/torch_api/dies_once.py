"""Under torchrun, rank 1 dies before its first call of xkern, in the first attempt only."""

import os
import sys
import time

import torch
import torch.distributed as dist

import xkern.torch as xk

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
# gloo would find the first attempt's addresses in torchrun's store, unless it connects at its first transfer.
os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
dist.init_process_group("gloo")
rank = dist.get_rank()
if attempt == "0" and rank == 1:
    time.sleep(1)
    sys.exit(1)
print(f"sum {xk.all_reduce(torch.ones(1)).item():.0f}")
dist.destroy_process_group()
