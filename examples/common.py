"""What the examples share: some text, and the start of a torchrun rank."""

import os
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The data model chapter of Python's language reference comes with every Python.
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())


def start_torch_rank() -> str:
    """Joins the other ranks, and returns the kind of device."""
    import torch
    import torch.distributed as dist

    gpus, rank = torch.cuda.device_count(), int(os.environ["LOCAL_RANK"])
    if 0 < gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL lets ranks share a GPU only if they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ["LOCAL_RANK"] = str(rank % gpus)  # which `Trainer` takes for the number of the GPU
    if gpus:
        torch.cuda.set_device(rank % gpus)
    dist.init_process_group("nccl" if gpus else "gloo")
    return "cuda" if gpus else "cpu"
