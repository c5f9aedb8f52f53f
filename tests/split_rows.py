"""Checks the benchmarks' rows for one rank of several at tiny sizes, on a CPU. It needs a process of its own."""

import functools
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import linear, timing, transport, video
from benchmarks.one_rank import as_torch_groups

torch.cuda.synchronize = lambda: None
torch.compile = functools.partial(torch.compile, backend="aot_eager")
wan = functools.partial(video.wan, 1, (2, 8, 8), num_attention_heads=8, attention_head_dim=12, ffn_dim=16)
flux = functools.partial(video.flux, 4, num_attention_heads=4, attention_head_dim=8, axes_dims_rope=(2, 2, 4))
with video.world("cpu"):
    for row in video.rows(wan, flux, {"the CPU": "native"}):
        row.tolerance = 1e-4
        timing.prepare(row)
        print(row.name)

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
linear.random = lambda *shape: torch.randn(shape)
with as_torch_groups(), mock.patch.object(transport, "join_alone"):
    (row := linear.one_rank(5)).tolerance = 1e-4
    timing.prepare(row)
    print(row.name)
