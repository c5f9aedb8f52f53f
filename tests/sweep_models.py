"""Runs every causal language model of transformers, and diffusers' transformers, against stock: make test-models

Given no model types, it also rewrites the tables in the docs.
"""

import collections
import sys
import traceback
import warnings

import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools, tables, tiny_diffusers, tiny_models
from tests.machine import DEVICE

VERDICTS = ("right", "refused", "wrong", "could not build")
_MIXERS = ("Conv1d", "Mamba", "Mixer", "DeltaNet", "Lightning", "Recurrent", "Rwkv", "LSTM", "LinearAttention")


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return loss.detach().view(1), torch.cat([x.flatten() for x in gradients])


def errors(ours, stock):
    return [float((a - b).norm() / b.norm()) for a, b in zip(ours, stock, strict=True)]


def _is_refusal(error):
    """An error that xkern raised on purpose."""
    raiser = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, NotImplementedError | ValueError) and any(
        x in raiser.filename for x in ("torch_api/", "xkern/")
    )


def _registered(kind, changes, ids, group):
    xk.register_transformers(group=group, layout="zigzag")
    model = tiny_models.build(kind, "xkern", **changes).to(DEVICE)
    ours = loss_and_gradients(
        model, xk.shard_batch(ids, labels=ids, group=group, layout="zigzag") | {"use_cache": False}
    )
    for x in ours:
        dist.all_reduce(x, group=group)
    return ours


def _enabled(kind, changes, ids, group):
    model = xk.SequenceParallel(group).enable(tiny_models.build(kind, "eager", **changes).to(DEVICE))
    loss, gradients = loss_and_gradients(model, {"input_ids": ids, "labels": ids, "use_cache": False})
    dist.all_reduce(gradients, group=group)
    return loss, gradients / group.size()


HOOKS = {"enable": _enabled, "register_transformers": _registered}


def judge(_rank, size, hook, kind, changes=None, length=23):
    """One of VERDICTS, and the reason."""
    group, changes = pools.GROUPS[size], changes or {}
    ids = torch.randint(4, tiny_models.VOCABULARY, (2, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    try:
        model = tiny_models.build(kind, "eager", **changes).to(DEVICE)
        stock = loss_and_gradients(model, {"input_ids": ids, "labels": ids, "use_cache": False})
        assert all(x.isfinite().all() for x in stock), "the stock model is not finite"
    except Exception as error:
        return "could not build", repr(error)
    try:
        loss, gradients = errors(HOOKS[hook](kind, changes, ids, group), stock)
    except Exception as error:
        return "refused" if _is_refusal(error) else "wrong", repr(error)
    return "right" if loss < 1e-5 and gradients < 1e-3 else "wrong", f"loss {loss:.1e} off, gradients {gradients:.1e}"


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
        return "refused" if _is_refusal(error) else "wrong", repr(error)
    return "right" if error < 1e-4 else "wrong", f"logits {error:.1e} off"


def planned_models():
    import diffusers

    names = (name for name in dir(diffusers) if "Transformer" in name and name.endswith("Model"))
    return sorted(name for name in names if getattr(getattr(diffusers, name), "_cp_plan", None))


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
    for name in planned_models():
        runs = [pools.shared("torch", 2).run(2, diffusion_errors, name, 7, extra)[0] for extra in (False, True)]
        worst = [max(x) for x in zip(*runs, strict=True)]
        assert max(worst) < 1e-4, (name, worst)
        rows.append([f"`{name}`", *(f"{x:.0e}" for x in worst)])
    return ["model", "error of the output", "error of the gradients"], rows


def _all_verdicts(rank, size, kind):
    import transformers

    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    verdicts = {"register_transformers": judge(rank, size, "register_transformers", kind)}
    if verdicts["register_transformers"][0] == "could not build":
        return verdicts | {"enable": verdicts["register_transformers"]}, False
    model = tiny_models.build(kind, "eager")
    balanced = {"output_router_logits": True} if hasattr(model.config, "output_router_logits") else {}
    verdicts["enable"] = judge(rank, size, "enable", kind, balanced)
    if verdicts["enable"][0] == "could not build":
        verdicts["enable"] = judge(rank, size, "enable", kind)
    if verdicts["enable"][0] == "right":
        verdicts["generate"] = judge_generation(rank, size, kind)
    names = [type(x).__name__ for x in model.get_decoder().modules()]
    return verdicts, not any(part in name for name in names for part in _MIXERS)


def _table(found):
    rows = collections.defaultdict(list)
    for kind, verdicts in found.items():
        verdict, reason = verdicts["enable"]
        if verdict == "right":
            rows["trains and generates" if verdicts["generate"][0] == "right" else "trains"].append(kind)
        elif verdict == "refused":
            rows[f"refused: {_short(reason)}"].append(kind)
    order = sorted(rows, key=lambda label: (not label.startswith("trains"), -len(rows[label])))
    return ["result", "model types"], [[label, ", ".join(rows[label])] for label in order]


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


def main(kinds):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    found, attention_only = {}, []
    try:
        for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            (found[kind], is_plain), (others, _) = pools.shared("torch", 2).run(2, _all_verdicts, kind)
            attention_only += [kind] * is_plain
            for way, (verdict, reason) in found[kind].items():
                if others[way][0] != verdict:
                    found[kind][way] = verdict, reason = "wrong", f"the ranks differ: {reason}; {others[way][1]}"
                print(f"{kind:28}{way:23}{verdict:17}{reason[:200]}", flush=True)
        if not kinds:
            tables.write("diffusers", *_diffusion_table())
    finally:
        pools.close_all()
    counts = {way: collections.Counter(x[way][0] for x in found.values() if way in x) for way in (*HOOKS, "generate")}
    for way, count in counts.items():
        print(f"{way}: " + ", ".join(f"{count[verdict]} {verdict}" for verdict in VERDICTS))
    right = sum(found[kind]["enable"][0] == "right" for kind in attention_only)
    print(f"enable: {right} right of the {len(attention_only)} that mix tokens only by attention")
    if not kinds:
        tables.write("transformers", *_table(found))
    return int(any(count["wrong"] for count in counts.values()) or right < 0.8 * len(attention_only))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
