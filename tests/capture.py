"""Saves q, k and v from two layers of a real model reading 2,048 tokens: python -m tests.capture"""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER, TOKENS = Path(__file__).parent.parent / ".cache", 2048
# Of the 30 layers, the second has the strongest sink: some logits are 33 above the largest among their own 128 tokens.
LAYERS = USUAL, SINK = 12, 18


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


def load(layer=USUAL):
    path = FOLDER / f"smollm2_layer_{layer}.npz"
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        np.savez(path, *capture(layer + 1)[layer])
    with np.load(path) as arrays:
        return tuple(arrays.values())


if __name__ == "__main__":
    for layer in LAYERS:
        print(f"{FOLDER}: layer {layer}, shapes {[x.shape for x in load(layer)]}")
