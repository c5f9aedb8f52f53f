"""What block-sparse attention keeps of a real model's attention, and what that costs in perplexity.

python -m examples.sparse_prefill

It also shows how uneven the ranks' heads are. xkern deals them in order: their costs are known only after they have
been exchanged, and by a rough model a second exchange would take about as long as it saves.
"""

import argparse
import itertools

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import xkern.torch as xk
from examples.common import MODEL, PROSE
from xkern import DensityObserver

parser = argparse.ArgumentParser()
parser.add_argument("--tokens", type=int, default=4096)
parser.add_argument("--thresholds", type=float, nargs="+", default=[0.99, 0.95, 0.9, 0.8])
parser.add_argument("--method", default="antidiagonal", choices=["antidiagonal", "mean_pool"])
parser.add_argument("--plot", default="density.png", help="where the last threshold's heat map goes")
arguments = parser.parse_args()


def sparse_attention(module, query, key, value, _mask, *, scaling, threshold, **_):
    """Serves one unpadded sequence, so the only mask is the causal one."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    mask = xk.estimate_block_mask(q, k, method=arguments.method, threshold=threshold, block_size=64)
    xk.observe_density(module.layer_idx, mask)
    work.append(xk.block_density(mask)[0][0].cpu())
    return xk.attention(q, k, v, causal=True, scale=scaling, block_mask=mask, block_size=64), None


@torch.no_grad()
def perplexity(**keywords):
    return model(ids, labels=ids, use_cache=False, **keywords).loss.exp().item()


def imbalance():
    """The slowest rank's blocks over the mean: for 3 ranks, for the best deal of the 9 heads to 3, and for 9 ranks."""
    deals = torch.tensor(list(itertools.permutations(range(9))))  # the first keeps the heads in order
    slowest = [heads[deals].view(-1, 3, 3).sum(2).amax(1) for heads in work]
    times = sum(3 * x[0] for x in slowest), sum(3 * x.min() for x in slowest), sum(9 * heads.max() for heads in work)
    return " | ".join(f"{x / sum(work).sum():.2f}" for x in times)


device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
tokens = AutoTokenizer.from_pretrained(MODEL)(PROSE, truncation=True, max_length=arguments.tokens)
ids = torch.tensor([tokens.input_ids], device=device)
dense = perplexity()
print(f"{ids.shape[1]} tokens, dense perplexity {dense:.3f}\n")
print("| threshold | density | perplexity | change | 3 ranks | 3, dealt by cost | 9 ranks |\n" + "|---" * 7 + "|")

AttentionInterface.register("sparse", sparse_attention)
model.set_attn_implementation("sparse")
DensityObserver.enable()
by_layer = []
for threshold in arguments.thresholds:
    work = []  # each layer's blocks, by head
    DensityObserver.complete_reset()
    DensityObserver.set_mode(f"{arguments.method}, threshold {threshold}")
    sparse, density = perplexity(threshold=threshold), DensityObserver.get_overall_density()
    print(f"| {threshold} | {density:.3f} | {sparse:.3f} | {sparse / dense - 1:+.1%} | {imbalance()} |", flush=True)
    by_layer.append(DensityObserver.get_per_layer_density())

print("\nDensity by layer, one column for each threshold")
for layer in by_layer[0]:
    print(f"{layer:2}", *(f"{densities[layer]:.3f}" for densities in by_layer))
DensityObserver.plot(arguments.plot)
