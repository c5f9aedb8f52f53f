"""Made `stored/`, at commit 85f2aa7 with torch 2.11. Later code has to read those files, so never run this again."""

import json

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

import xkern.torch as xk
from tests.release import models, surface
from tests.release.models import STORED


def export(module, inputs, name):
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths
    program.example_inputs = None
    torch.export.save(program, STORED / f"{name}.pt2")


def on_rank(rank):
    inputs = models.collective_inputs(rank)
    if rank == 0:
        export(models.Collectives(), inputs, "collectives")
    saved = {"collectives": models.Collectives()(*inputs)}
    for kind in ("ddp", "fsdp"):
        feedback, step = models.with_feedback(kind)
        for _ in range(3):
            step()
        saved[kind] = feedback.state_dict()
    torch.save(saved, STORED / f"rank{rank}.pt")
    dcp.save(
        {f"{kind}{rank}": saved[kind] for kind in ("ddp", "fsdp")}, checkpoint_id="tests/release/stored/checkpoint"
    )


if __name__ == "__main__":
    models.on_two_ranks(on_rank)
    described = {"signatures": surface.signatures(), "schemas": surface.schemas()}
    lines = {
        part: ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in x.items()) for part, x in described.items()
    }
    (STORED / "surface.json").write_text("{\n" + ",\n".join(f'"{k}": {{\n{v}\n}}' for k, v in lines.items()) + "\n}\n")

    x = models.numbers(8, 128) * 10.0 ** torch.tensor([-30, -6, -2, 0, 0, 2, 6, 30])[:, None]
    x[3], x[4, 5] = 0, torch.inf
    arrays = {"x": x.numpy()}
    for name in models.FORMATS:
        data, scales = xk.quantize(x, name)
        arrays[f"{name}.data"], arrays[f"{name}.scales"] = data.view(torch.uint8).numpy(), scales.numpy()
        arrays[f"{name}.values"] = xk.dequantize(data, scales, name).numpy()
    np.savez_compressed(STORED / "formats.npz", **arrays)

    export(models.EveryOp(), models.every_op_inputs(), "every_op")
    torch.save(models.EveryOp()(*models.every_op_inputs()), STORED / "every_op.pt")
