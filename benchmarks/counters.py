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
_KERNELS = {
    "forward": "Triton forward",
    "fprop": "cuDNN forward",
    "query_grad": "Triton dQ",
    "key_grad": "Triton dK and dV",
    "bprop": "cuDNN backward",
}


def read() -> dict[str, dict[str, float]] | None:
    """None, with the reason printed, where the counters cannot be read. Many systems keep them for root."""
    if shutil.which("ncu") is None:
        print("No counters: ncu is not on the PATH.")
        return None
    options = ["--clock-control=none", "--profile-from-start=off", "--csv", "--page=raw", "--print-units=base"]
    options += [f"--kernel-name=regex:{'|'.join(_KERNELS)}", f"--metrics={','.join(x for x, _ in _METRICS.values())}"]
    run = subprocess.run(["ncu", *options, sys.executable, "-m", __name__], capture_output=True, text=True, check=False)
    if run.returncode:
        print(f"No counters: {(run.stdout + run.stderr)[-1000:]}")
        return None
    launches = list(csv.DictReader(line for line in run.stdout.splitlines() if line.startswith('"')))
    return {
        label: {key: round(float(launch[name].replace(",", "")) * unit, 3) for key, (name, unit) in _METRICS.items()}
        for part, label in _KERNELS.items()
        for launch in launches
        if part in launch["Kernel Name"]
    }


def _run_kernels() -> None:
    import torch

    import xkern.torch

    qkv = [torch.randn(1, 16384, 16, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True) for _ in range(3)]
    for after in (torch.cuda.profiler.start, torch.cuda.profiler.stop):  # the first round compiles
        for backend in ("triton", "cudnn"):
            torch.autograd.grad(xkern.torch.attention(qkv[0], qkv[1], qkv[2], backend=backend), qkv, qkv[0])
        torch.cuda.synchronize()
        after()


if __name__ == "__main__":
    _run_kernels()
