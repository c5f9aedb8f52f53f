"""Settles the environment. It must be imported before Triton or JAX."""

import importlib.metadata
import os

import torch

GPU = torch.cuda.is_available()
HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0)
DEVICE = "cuda" if GPU else "cpu"

for name in ("XKERN_BACKEND", "XKERN_CHECK"):
    os.environ.pop(name, None)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"  # as in JAX's own tests
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False  # or the stock models' convolutions would be no fp32 reference
if GPU:
    # XLA would time many kernels for each product of the portable backend.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
else:
    os.environ.update(TRITON_INTERPRET="1", JAX_NUM_CPU_DEVICES="8", JAX_PLATFORMS="cpu")
    # Compiling takes longer than running at these sizes. The older emitters, which jaxlib 0.11 lacks, halve its time.
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    flags += ["--xla_cpu_use_fusion_emitters=false"] * importlib.metadata.version("jaxlib").startswith("0.10.")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))

    from tests import faster_interpreter

    faster_interpreter.install()
