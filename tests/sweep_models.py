"""Runs every causal language model of transformers, and diffusers' transformers, against stock: make test-models

Given no model types, it also rewrites the tables in the docs.
"""

import collections
import sys
import traceback
import warnings

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xkern.torch as xk
from tests import pools, tables, tiny_diffusers, tiny_models
from tests.machine import DEVICE

VERDICTS = ("right", "refused", "wrong", "could not build")


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return loss.detach().view(1), torch.cat([x.flatten() for x in gradients])


def errors(ours, stock):
    return [float((a - b).norm() / b.norm()) for a, b in zip(ours, stock, strict=True)]


def is_refusal(error):
    """An error that xkern raised on purpose."""
    raiser = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, NotImplementedError | ValueError) and any(
        x in raiser.filename for x in ("torch_api/", "xkern/")
    )


class WholeFloats(TorchDispatchMode):
    """Notes the ops that make floats with several for each token of the sequence, whose length is a prime."""

    def __init__(self, rows, length):
        super().__init__()
        self.rows, self.length, self.ops = rows, length, []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if torch.is_tensor(x) and x.is_floating_point() and {self.length, self.rows * self.length} & {*x.shape}:
                self.ops += [str(op)] * (x.untyped_storage().nbytes() > 2 * self.rows * self.length * x.element_size())
        return result


def judge(_rank, size, kind, changes=None, length=23):
    """One of VERDICTS, the reason, and whether the stream was a shard throughout."""
    group, changes = pools.GROUPS[size], changes or {}
    ids = torch.randint(4, tiny_models.VOCABULARY, (2, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    try:
        model = tiny_models.build(kind, "eager", **changes).to(DEVICE)
        stock = loss_and_gradients(model, batch)
        assert all(x.isfinite().all() for x in stock), "the stock model is not finite"
    except Exception as error:
        return "could not build", repr(error), False
    try:
        loss, gradients = loss_and_gradients(xk.SequenceParallel(group).enable(model), batch)
        dist.all_reduce(gradients, group=group)
        loss, gradients = errors((loss, gradients / size), stock)
        with WholeFloats(2, length) as whole, torch.no_grad():
            model(**batch)
    except Exception as error:
        return "refused" if is_refusal(error) else "wrong", repr(error), False
    reason = f"loss {loss:.1e} off, gradients {gradients:.1e}" + "".join(f"; whole at {op}" for op in whole.ops[:1])
    return "right" if loss < 1e-5 and gradients < 1e-3 else "wrong", reason, not whole.ops


def judge_generation(_rank, size, kind):
    """By the logits of each step, from a batch with left padding."""
    ids = torch.randint(4, tiny_models.VOCABULARY, (2, 11), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    mask = (torch.arange(11, device=DEVICE) >= torch.tensor([[0], [3]], device=DEVICE)).long()
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}

    def logits(model):
        return torch.stack(model.generate(input_ids=ids, attention_mask=mask, do_sample=False, **options).logits)

    try:
        stock = logits(model := tiny_models.build(kind, "eager").to(DEVICE))
    except Exception as error:
        return "could not build", repr(error)
    try:
        (error,) = errors([logits(xk.SequenceParallel(pools.GROUPS[size]).enable(model))], [stock])
    except Exception as error:
        return "refused" if is_refusal(error) else "wrong", repr(error)
    return "right" if error < 1e-4 else "wrong", f"logits {error:.1e} off"


def diffusion_models(has_plan=True):
    """By whether `enable` finds a plan for the class."""
    import diffusers

    from torch_api.hooks.diffusers.table import plan_for

    def is_planned(kind):
        try:
            return bool(plan_for(kind.__new__(kind), None))
        except NotImplementedError:
            return False

    names = (name for name in dir(diffusers) if "Transformer" in name and name.endswith("Model"))
    return sorted(name for name in names if is_planned(getattr(diffusers, name)) == has_plan)


def diffusion_errors(_rank, size, name, text, extra):
    """Of the outputs and of the mean gradients. With `extra` inputs the model is checkpointed too."""
    group, (model, inputs) = pools.GROUPS[size], tiny_diffusers.build(name, text, extra)

    def run():
        model.zero_grad()
        out = torch.cat([x.flatten() for x in model(**inputs).to_tuple()])
        out.square().sum().backward()
        return out.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

    stock = run()
    xk.SequenceParallel(group).enable(model)
    if extra:
        model.enable_gradient_checkpointing()
    out, gradients = run()
    dist.all_reduce(gradients, group=group)
    return errors((out, gradients / size), stock)


def _diffusion_table():
    rows = []
    for name in diffusion_models():
        runs = [pools.shared("torch", 2).run(2, diffusion_errors, name, 7, extra)[0] for extra in (False, True)]
        worst = [max(x) for x in zip(*runs, strict=True)]
        assert max(worst) < 1e-4, (name, worst)
        rows.append([f"`{name}`", *(f"{x:.0e}" for x in worst)])
    rows.append(
        [", ".join(x.partition("Transformer")[0] or x for x in diffusion_models(False)), *["refused: no plan"] * 2]
    )
    return ["model", "error of the output", "error of the gradients"], rows


def _all_verdicts(rank, size, kind):
    import transformers

    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    *trained, is_flat = judge(rank, size, kind)
    if trained[0] != "right":
        return {"train": trained}, False
    if hasattr(tiny_models.config_for(kind), "output_router_logits"):
        *balanced, is_flat_too = judge(rank, size, kind, {"output_router_logits": True})
        trained, is_flat = (
            (trained, is_flat) if balanced[0] == "could not build" else (balanced, is_flat and is_flat_too)
        )
    return {"train": trained, "generate": judge_generation(rank, size, kind)}, is_flat


def _table(found, flat):
    rows = collections.defaultdict(list)
    for kind, verdicts in found.items():
        verdict, reason = verdicts["train"]
        if verdict == "right":
            does = "trains and generates" if verdicts["generate"][0] == "right" else "trains"
            rows[f"{does}, flat" if kind in flat else f"{does}, not flat"].append(kind)
        elif verdict == "refused":
            rows[f"refused: {_short(reason)}"].append(kind)
    order = sorted(rows, key=lambda label: (not label.startswith("trains"), -len(rows[label])))
    return ["result", "model types"], [[label, ", ".join(rows[label])] for label in order]


def listed(label):
    """The model types in the docs' rows that start with `label`."""
    rows = (row.split("|")[2] for row in tables.read("transformers").splitlines() if row.startswith(f"| {label}"))
    return {kind.strip() for row in rows for kind in row.split(",")}


def _short(reason):
    for part, label in {
        "mixes its tokens": "it mixes tokens outside attention",
        "own attention": "it computes attention itself",
        "attention interface": "it has no attention that xkern can replace",
        "stacks of": "its layers are not transformers' usual ones",
        "mask": "it needs a mask that xkern lacks",
        "to attention": "it passes attention something that xkern lacks",
    }.items():
        if part in reason:
            return label
    return "another reason, which the error gives"


def _gathers_its_keys(kind):
    """Top-k attention does by design."""
    return "indexed_attention" in (getattr(tiny_models.config_for(kind).get_text_config(), "layer_types", None) or ())


def main(kinds):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    found, flat = {}, set()
    try:
        for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            (found[kind], is_flat), (others, _) = pools.shared("torch", 2).run(2, _all_verdicts, kind)
            flat |= {kind} if is_flat else set()
            for way, (verdict, reason) in found[kind].items():
                if others[way][0] != verdict:
                    found[kind][way] = verdict, reason = "wrong", f"the ranks differ: {reason}; {others[way][1]}"
                print(f"{kind:28}{way:10}{verdict:17}{reason[:200]}", flush=True)
        if not kinds:
            tables.write("diffusers", *_diffusion_table())
    finally:
        pools.close_all()
    counts, lost = {}, set()
    for way, label in (("train", "trains"), ("generate", "trains and generates")):
        verdicts = {kind: x[way][0] for kind, x in found.items() if way in x}
        counts[way] = collections.Counter(verdicts.values())
        lost |= {kind for kind in listed(label) & found.keys() if verdicts.get(kind) != "right"}
        print(f"{way}: " + ", ".join(f"{counts[way][verdict]} {verdict}" for verdict in VERDICTS))
    trained = {kind for kind, x in found.items() if x["train"][0] == "right"}
    print(f"flat: {len(flat & trained)} of the {len(trained)} that train; not {', '.join(sorted(trained - flat))}")
    print(f"lost since the docs' table: {', '.join(sorted(lost)) or 'none'}")
    may_be_flat = {x for x in trained if not _gathers_its_keys(x)}
    has_failed = any(x["wrong"] for x in counts.values()) or lost or len(flat & trained) < 0.9 * len(may_be_flat)
    if not (kinds or has_failed):
        tables.write("transformers", *_table(found, flat))
    return int(bool(has_failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
