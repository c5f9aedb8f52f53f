"""The dense attention kernels' hardware counters, through Nsight Compute, which runs this module."""

import csv
import shutil
import subprocess
import sys

_METRICS = {
    "ms": ("gpu__time_duration.sum", 1e-6),
    "tensor": ("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed", 1),
    "l2": ("lts__throughput.avg.pct_of_peak_sustained_elapsed", 1),
}
# By a part of the kernel's name, in the order in which `_run_kernels` starts them.
_KERNELS = (
    ("forward", "Gluon forward"),
    ("backward", "Gluon backward"),
    ("forward", "Gluon forward, 32 heads of 64"),
    ("backward", "Gluon backward, 32 heads of 64"),
    ("forward", "Gluon forward, 16 heads of 192"),
    ("backward", "Gluon dK and dV, 16 heads of 192"),
    ("query_grad", "Triton dQ, 16 heads of 192"),
    ("forward", "Triton forward"),
    ("query_grad", "Triton dQ"),
    ("key_grad", "Triton dK and dV"),
    ("fprop", "cuDNN forward"),
    ("bprop", "cuDNN backward"),
    ("forward", "Triton forward over NOSA's blocks, 65,536 tokens"),
)


def read() -> dict[str, dict[str, float]] | None:
    """None, with the reason printed, where the counters cannot be read. Many systems keep them for root."""
    if shutil.which("ncu") is None:
        print("No counters: ncu is not on the PATH.")
        return None
    options = ["--clock-control=none", "--profile-from-start=off", "--csv", "--page=raw", "--print-units=base"]
    options += [
        f"--kernel-name=regex:{'|'.join(dict(_KERNELS))}",
        f"--metrics={','.join(x for x, _ in _METRICS.values())}",
    ]
    run = subprocess.run(["ncu", *options, sys.executable, "-m", __name__], capture_output=True, text=True, check=False)
    if run.returncode:
        print(f"No counters: {(run.stdout + run.stderr)[-1000:]}")
        return None
    launches = list(csv.DictReader(line for line in run.stdout.splitlines() if line.startswith('"')))
    return {
        label: {key: round(float(launch[name].replace(",", "")) * unit, 3) for key, (name, unit) in _METRICS.items()}
        for (part, label), launch in zip(_KERNELS, launches[1:], strict=True)  # the first row holds the units
        if part in launch["Kernel Name"]
    }


def _run_kernels() -> None:
    import torch

    import xkern.torch
    from benchmarks.decoding import nosa_inputs

    *qkv, bias = nosa_inputs(1, 65536, 65536)
    indices = xkern.torch.nosa_select_blocks(*qkv[:2], bias)
    calls = [("gluon", 16, 128), ("gluon", 32, 64), ("gluon", 16, 192), ("triton", 16, 128), ("cudnn", 16, 128)]
    for after in (torch.cuda.profiler.start, torch.cuda.profiler.stop):  # the first round compiles
        for backend, heads, dim in calls:
            shapes = [(1, 16384, heads, size) for size in (dim, dim, min(dim, 128))]
            q, k, v = (torch.randn(x, dtype=torch.bfloat16, device="cuda", requires_grad=True) for x in shapes)
            torch.autograd.grad(xkern.torch.attention(q, k, v, backend=backend), (q, k, v), v)
        xkern.torch.attention(*qkv, causal=True, block_indices=indices, key_bias=bias)
        torch.cuda.synchronize()
        after()


if __name__ == "__main__":
    _run_kernels()
