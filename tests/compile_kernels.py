"""Runs PyTorch's front-end as if on a GPU, compiling each launch in place of starting it.

python -m tests.compile_kernels ARCH usual|hungriest
"""

import json
import os
import re
import sys

import torch

import torch_api._runtime.framework
import xkern.torch
from tests.every_op import calls, swaps
from tests.launches import instead
from xkern.formats import FORMATS
from xkern.framework import Target
from xkern.launch.compiler import Pointer, compile_plan

ARCH = int(sys.argv[1])
reports = []


def widest(ptx, operation):
    accesses = re.findall(rf"{operation}\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\S* .*?, (0x\w+)", ptx) if operation == "ld" else []
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in accesses] + [int(size, 16) for size in copies]
    return max(sizes, default=0)


def compile_only(plan, inputs):
    outputs = [spec and torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in plan.outputs]
    dtypes = ["uint8" if x is None else str(x.dtype).removeprefix("torch.") for x in (*inputs, *outputs)]
    kernel = compile_plan(plan, [Pointer(dtype) for dtype in dtypes], ARCH)
    ptx = kernel.asm["ptx"]
    matrix = "wgmma" if "wgmma" in ptx else "tcgen05" if "tcgen05.mma" in ptx else "mma" if "mma.sync" in ptx else None
    widths = {"widest_load": widest(ptx, "ld"), "widest_store": widest(ptx, "st")}
    limits = {
        "registers_wanted": getattr(plan.arguments.get("cfg"), "registers", 0) if matrix else 0,
        "registers_allowed": int(found[1]) if (found := re.search(r"\.maxnreg (\d+)", ptx)) else 0,
    }
    facts = {
        "shared": kernel.metadata.shared,
        "matrix": matrix,
        "fp8_from": re.findall(r"cvt\S*\.e\dm\dx2\.(f\d+)", ptx),
    }
    facts["narrow_rows"] = plan.kernel == "mean_pool.forward" and inputs[0].shape[-1] < 8  # NOSA's bias
    facts["narrow_rows"] |= plan.kernel == "repack.repack" and plan.arguments["field_0"].channels == 1  # an LSE
    reports.append({"kernel": plan.kernel, **facts, **widths, **limits})
    return outputs


def array(shape, dtype):
    return torch.zeros(shape, dtype=getattr(torch, dtype), requires_grad="float" in dtype)


os.environ["XKERN_BACKEND"] = "triton"
torch_api._runtime.framework.launcher = instead(compile_only)
torch_api._runtime.framework.device_target = lambda _: Target(True, ARCH, multiprocessors=132)
transposed = (lambda x: xkern.torch.addcmul(x, x.T, x), (array((256, 256), "bfloat16"),), False)
long_walk = (lambda q: xkern.torch.attention(q, q, q), (array((1, 4096, 8, 128), "bfloat16"),), False)
hungriest = [
    (lambda q: xkern.torch.attention(q, q, q, causal=True), (array((1, length, 1, dim), dtype),), True)
    for length, dim, dtype in (
        (512, 256, "bfloat16"),
        (512, 512, "bfloat16"),
        (512, 256, "float32"),
        (512, 128, "float32"),
        (2**17, 128, "float16"),
    )
]
hungriest += [
    (
        lambda q, bias: xkern.torch.attention(q, q, q, bias=bias, mask=bias.detach() > 0, dropout=0.1),
        (array((1, 512, 1, dim), dtype), array((1, 1, 512, 512), "float32")),
        True,
    )
    for dim, dtype in ((256, "bfloat16"), (512, "bfloat16"), (128, "float32"))
]
hungriest += [
    (
        lambda q, g: xkern.torch.gated_delta_rule(q, q, q, g, g),
        (array((1, 1024, 1, dim), dtype), array((1, 1024, 1), dtype)),
        True,
    )
    for dim, dtype in ((256, "bfloat16"), (256, "float32"))
]
hungriest += [
    (
        lambda q: xkern.torch.topk_attention(q, q[:, :, :1], q[:, :, :1, :512], array((1, 8, 64), "int32")),
        (array((1, 8, 64, dim), dtype),),
        True,
    )
    for dim, dtype in ((576, "float16"), (576 if ARCH == 90 else 256, "float32"))
]
swaps(torch_api._runtime.framework.TORCH, array)
chosen = {"usual": (*calls(xkern.torch, array, FORMATS), transposed, long_walk), "hungriest": hungriest}[sys.argv[2]]
for function, arguments, differentiable in chosen:
    with torch.set_grad_enabled(differentiable):
        result = function(*arguments)
    if differentiable:
        result.backward(torch.zeros_like(result))
print(json.dumps(reports))
