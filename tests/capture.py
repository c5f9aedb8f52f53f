"""Saves q, k and v from a layer of a real model reading 2,048 tokens: python -m tests.capture"""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATH = Path(__file__).parent.parent / ".cache" / "smollm2_qkv.npz"
LAYER, TOKENS = 12, 2048


def prose_ids(count):
    from transformers import AutoTokenizer

    text = " ".join((topics["objects"] + topics["execmodel"] + topics["types"]).split())
    return AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :count]


def capture(layers):
    """Each layer's q, k and v as [1, S, H, D], after the rotary embedding."""
    from transformers import AttentionInterface, AutoModel

    seen, stock = [], AttentionInterface()["sdpa"]

    def record(module, *arguments, **keywords):
        seen.append([x.transpose(1, 2).numpy() for x in arguments[:3]])
        return stock(module, *arguments, **keywords)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="record")
    model.config.num_hidden_layers = layers
    with torch.no_grad():
        model(prose_ids(TOKENS), use_cache=False)
    return seen


def load():
    if not PATH.exists():
        PATH.parent.mkdir(exist_ok=True)
        np.savez(PATH, *capture(LAYER + 1)[LAYER])
    with np.load(PATH) as arrays:
        return tuple(arrays.values())


if __name__ == "__main__":
    print(f"{PATH}: shapes {[x.shape for x in load()]}")
