"""Compiles the Gluon kernels of one call without a GPU, and prints what the assembler made of them.

python -m tests.compile_gluon CASE
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
from triton import knobs

import torch_api._runtime.framework
import xkern.torch
from benchmarks.one_rank import EchoCommunicator, as_torch_groups
from tests.launches import instead
from xkern.framework import Target
from xkern.launch.compiler import Pointer, compile_plan

SIZE = 1024
reports = {}


def array(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def every_option():
    masks = {"segment_ids": array(1, SIZE, dtype=torch.int64), "block_mask": array(1, 8, 16, 16, dtype=torch.bool)}
    scores = {"softcap": 300.0, "scale": torch.tensor(0.1), "sinks": array(8), "key_bias": array(1, SIZE, 1)}
    return (
        masks
        | scores
        | {"mask": array(1, 8, 1, SIZE, dtype=torch.bool), "dropout": 0.1, "block_size": 64, "dtype": torch.float16}
    )


# Bands and batch sizes are no variants.
TUNED = {
    "128": {},
    "64": {"dim": 64},
    "64, in groups of 4": {"dim": 64, "kv_heads": 2},
    "72": {"dim": 72},
    "80, long": {"dim": 80, "size": 2048},
    "64, large, on 3 ranks": {"dim": 64, "size": 2**15, "sinks": array(8), "group": EchoCommunicator(1, 3)},
    "192": {"dim": 192},
    "256": {"dim": 256},
    "grouped and ordered, in a ring": {"kv_heads": 2, "deterministic": True, "group": EchoCommunicator(1, 2)},
    "documents": {"segment_ids": array(1, SIZE, dtype=torch.int32)},
    "blocks": {"block_mask": array(1, 8, 8, 8, dtype=torch.bool)},
    "dropout": {"dropout": 0.1},
    "a mask": {"mask": array(SIZE, SIZE, dtype=torch.bool)},
    "a cache": {"positions": array(1, SIZE, dtype=torch.int32)},
}
CASES = TUNED | {
    "72, with sinks, on 3 ranks": {"dim": 72, "sinks": array(8), "group": EchoCommunicator(1, 3)},
    "every option, 40": every_option() | {"dim": 40},
    "every option, 128, ordered": every_option() | {"deterministic": True},
    "every option but dropout, 128": every_option() | {"dropout": 0.0},  # which takes the most shared memory
    "every option, 192": every_option() | {"dim": 192, "kv_heads": 1},
    "every option, 256": every_option() | {"dim": 256},
}


def jump_target(text):
    return int(found[1], 16) if (found := re.search(r"BRA.* (0x\w+)", text)) else None


def barriers_in_rescaling(lines):
    """Only some warps take the branch that finds a new maximum, so a barrier in it would wait for ever."""
    spans = [(at, target) for at, text in lines if (target := jump_target(text)) and target > at]
    branches = [" ".join(text for at, text in lines if first < at < last) for first, last in spans]
    # Top-k's branch only multiplies its sums. So does its last step, which also stores them.
    rescaling = [x for x in branches if "FMNMX" in x or (x.count("FMUL") == 128 and "STG" not in x)]
    rescaling = [x for x in rescaling if "HGMMA" not in x]
    assert len(rescaling) >= 2, "one for each warpgroup"
    return sum(x.count("BAR.") for x in rescaling)


def spills_in_product_loops(lines):
    """Loads and stores of local memory, in the innermost loops that hold matrix products."""
    products = [at for at, text in lines if "HGMMA" in text]
    # Waits at barriers come after the exit, and jump back from there.
    end = min(at for at, text in lines if "EXIT" in text and at > products[-1])
    jumps = [(target, at) for at, text in lines if at < end and (target := jump_target(text))]
    loops = [(first, last) for first, last in jumps if any(first <= at <= last for at in products)]
    inner = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    assert len(inner) in (2, 4), "one for each warpgroup"
    return sum(bool(re.search("STL|LDL", text)) for at, text in lines for a in inner if a[0] <= at <= a[1])


def disassembled(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        sass = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)
    return [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/ +(.*?);", sass)]


def compile_only(plan, inputs):
    outputs = [spec and torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in plan.outputs]
    if plan.gluon or plan.kernel.endswith(("finish", "sum_stacked", "list_tiles", "summarize_mask")):
        first = next(x for x in inputs if x is not None)
        dtypes = [str((first if x is None else x).dtype).removeprefix("torch.") for x in (*inputs, *outputs)]
        kernel = compile_plan(plan, list(map(Pointer, dtypes)), 90)
        report = {"kernel": plan.kernel, "shared": kernel.metadata.shared}
        if plan.gluon and kernel.hash not in reports:
            lines = disassembled(kernel)
            waits, products = (sum(name in text for _, text in lines) for name in ("WARPGROUP.DEPBAR", "HGMMA"))
            # Where ptxas serializes the products, it waits after each.
            report["serialized"], is_dense = (
                waits >= products,
                "linear" not in plan.kernel and "topk" not in plan.kernel,
            )
            report["columns"] = sorted({int(n) for _, text in lines for n in re.findall(r"HGMMA\.64x(\d+)", text)})
            report["spills"] = is_dense and spills_in_product_loops(lines)
            rescales = plan.kernel.startswith("attention") and plan.kernel.endswith("forward")
            report["deadlocks"] = rescales and barriers_in_rescaling(lines)
        reports.setdefault(kernel.hash, report)
    return outputs


def compile_call(dim=128, kv_heads=8, dtype=torch.bfloat16, positions=None, size=SIZE, **options):
    shapes = (8, dim), (kv_heads, dim), (kv_heads, 128 if dim == 192 else dim)
    qkv = [array(1, size, *x, dtype=dtype) for x in shapes]
    if positions is None:
        attend = xkern.torch.attention if "mask" in options else xkern.torch.ring_attention
        out = attend(*qkv, backend="gluon", **options)
        out.backward(out.detach())
    else:
        xkern.torch.cached_attention(*(x.detach() for x in qkv), positions, positions, backend="gluon")


def compile_other_ops():
    ids, keys, gates = array(1, 4096, dtype=torch.int32), array(1, 4096, 1, 128), array(1, 4096, 2, dtype=torch.float32)
    values, latent = array(1, 4096, 2, 128), array(1, 256, 1, 576)
    for out in (
        xkern.torch.gated_delta_rule(
            keys, keys, values, gates, gates, normalize_qk=True, segment_ids=ids
        ),  # in segments
        xkern.torch.topk_attention(array(1, 256, 64, 576), latent, None, ids.view(1, 256, 16), value_size=512),
    ):
        out.backward(out.detach())


if __name__ == "__main__":
    torch_api._runtime.framework.launcher = instead(compile_only)
    torch_api._runtime.framework.device_target = lambda _: Target(True, 90, multiprocessors=132)
    with as_torch_groups():
        compile_other_ops() if sys.argv[1] == "other ops" else compile_call(**CASES[sys.argv[1]])
    print(json.dumps(list(reports.values())))
