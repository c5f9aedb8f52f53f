"""Runs every causal language model of transformers on 2 ranks, against the stock model: make test-models"""

import collections
import sys
import traceback
import warnings

import torch
import torch.distributed as dist

import xkern.torch as xk
from tests import pools, tiny_models
from tests.machine import DEVICE

VERDICTS = ("right", "refused", "wrong", "could not build")


def _loss_and_gradients(model, batch):
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return loss.detach().view(1), torch.cat([x.flatten() for x in gradients])


def _is_refusal(error):
    """An error that xkern raised on purpose."""
    raiser = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, NotImplementedError | ValueError) and any(
        x in raiser.filename for x in ("torch_api/", "xkern/")
    )


def judge(_rank, size, kind, changes=None, length=23):
    """One of VERDICTS, and the reason."""
    group, changes = pools.GROUPS[size], changes or {}
    xk.register_transformers(group=group, layout="zigzag")
    ids = torch.randint(4, tiny_models.VOCABULARY, (2, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    try:
        stock = _loss_and_gradients(
            tiny_models.build(kind, "eager", **changes).to(DEVICE), {"input_ids": ids, "labels": ids}
        )
        assert all(x.isfinite().all() for x in stock), "the stock model is not finite"
    except Exception as error:
        return "could not build", repr(error)
    try:
        model = tiny_models.build(kind, "xkern", **changes).to(DEVICE)
        ours = _loss_and_gradients(model, xk.shard_batch(ids, labels=ids, group=group, layout="zigzag"))
    except Exception as error:
        return "refused" if _is_refusal(error) else "wrong", repr(error)
    for x in ours:
        dist.all_reduce(x, group=group)
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(ours, stock, strict=True)]
    return "right" if errors[0] < 1e-5 and errors[1] < 1e-3 else "wrong", "loss {:.1e} off, gradients {:.1e}".format(
        *errors
    )


def _quietly(*arguments):
    import transformers

    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    return judge(*arguments)


def main(kinds):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    found = collections.defaultdict(list)
    try:
        for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            (verdict, reason), (other, other_reason) = pools.shared("torch", 2).run(2, _quietly, kind)
            if other != verdict:
                verdict, reason = "wrong", f"the ranks differ: {reason}; {other_reason}"
            found[verdict].append(kind)
            print(f"{kind:28}{verdict:17}{reason[:150]}", flush=True)
    finally:
        pools.close_all()
    print("\n" + ", ".join(f"{len(found[verdict])} {verdict}" for verdict in VERDICTS))
    return 1 if found["wrong"] or not found["right"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
