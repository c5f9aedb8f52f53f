"""Tries `enable_kernels` on a tiny random instance of every language model in transformers.

python -m tests.sweep_kernels [TYPE ...]
"""

import collections
import copy
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import xkern.torch as xk
from tests import tables
from tests.hooks.common import build, padded, tokens
from tests.sweep_models import errors, is_refusal, loss_and_gradients

HEADS = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}


def trained(model):
    batch = padded(tokens())
    batch["attention_mask"][0] = 1  # what a query without keys gives is up to each kernel
    return loss_and_gradients(model, batch)


def generated(model, cache):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": padded(tokens(length=11))["attention_mask"][:1].repeat(2, 1), "do_sample": False}
    options |= {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    return [torch.stack(model.generate(input_ids=tokens(length=11), **options).logits)]


WAYS = {
    "trains": trained,
    "generates": lambda x: generated(x, "own"),
    "with a static cache": lambda x: generated(x, "static"),
}


def judge(model, way):
    try:
        stock = WAYS[way](copy.deepcopy(model))
        assert all(x.isfinite().all() for x in stock)
    except Exception as error:
        return "could not build", repr(error)
    try:
        error = max(errors(WAYS[way](xk.enable_kernels(copy.deepcopy(model))), stock))
    except Exception as error:
        return "refused" if is_refusal(error) else "wrong", repr(error)
    return "right" if error < 1e-3 else "wrong", f"{error:.1e} off"


def main(kinds):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = collections.defaultdict(collections.Counter)
    for head, known in HEADS.items():
        for kind in (x for x in known if x in kinds or not kinds):
            try:
                changes = {} if "Causal" in head else {"is_decoder": False, "decoder_start_token_id": 1}
                # Its recurrence reads what attention gave a query without keys, which is 0 in SDPA too.
                model = build(kind, "sdpa" if kind == "recurrent_gemma" else "eager", head=head, **changes)
            except Exception:
                continue
            for way in list(WAYS)[: 1 if "Masked" in head else 3]:
                verdict, reason = judge(model, way)
                counts[head, way][verdict] += 1
                print(f"{kind:28}{head[12:]:10}{way:21}{verdict:17}{reason[:200]}", flush=True)
    rows = [
        [f"`{head}`", way, *(str(x[name]) for name in ("right", "refused", "wrong"))]
        for (head, way), x in counts.items()
    ]
    if not kinds:
        tables.write("kernels", ["class", "what it does", "types that are right", "refused", "wrong"], rows)
    return int(any(x["wrong"] for x in counts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
