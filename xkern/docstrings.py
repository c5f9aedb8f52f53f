"""What the public functions' arguments mean, written once for both front-ends."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def _describe(note: str, **meanings: str) -> Callable[[Function], Function]:
    """A decorator that adds the note, and the meaning of each of the function's arguments, to its docstring."""

    def decorate(function: Function) -> Function:
        names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
        lines = [textwrap.fill(f"{x}: {(_COMMON | meanings)[x]}", 112, subsequent_indent="    ") for x in names]
        paragraphs = [inspect.getdoc(function), *(textwrap.fill(x, 116) for x in note.split("\n\n"))]
        function.__doc__ = "\n\n".join(
            [*filter(None, paragraphs), "Args:\n" + textwrap.indent("\n".join(lines), "    ")]
        )
        return function

    return decorate


_COMMON = {
    "backend": 'What computes the result: "triton", "portable" or "auto", and "gluon" for `topk_attention` and the '
    "recurrences. Left out, it follows `XKERN_BACKEND`.",
    "group": "The process group. Left out, it is all ranks, or one rank if there is no process group.",
    "axis_name": "The mesh axis of the ranks, or a tuple of axes. Without it, outside `shard_map`, there is one rank.",
    "layout": 'Which tokens a rank holds: "contiguous", "zigzag" or "striped".',
}

_ATTENTION = {
    "q": "The queries, [B, Sq, Hq, D]. D is at most 512.",
    "k": "The keys, [B, Sk, Hkv, D]. Hkv divides Hq.",
    "v": "The values, [B, Sk, Hkv, Dv]. Dv is at most 512.",
    "causal": "A query sees no later key. If Sq and Sk differ, the last query lines up with the last key.",
    "scale": "The factor on the logits, `D ** -0.5` by default. It may be a 0-d array, also a traced one. "
    "It gets no gradient.",
    "window": "`(left, right)`: how many keys a query sees before and after its own. -1 is unbounded.",
    "softcap": "With it, the logits are `softcap * tanh(scale * qk / softcap)`.",
    "segment_ids": "Integer [B, S], or a pair of those for queries and keys. A token sees its own id only, and a "
    "negative id is padding. Without `jax_enable_x64`, JAX needs ids under 2^31: a larger one raises in a NumPy array, "
    "and gives its query NaN in a uint32 array on the device.",
    "mask": "Bool, which broadcasts to [B, Hq, Sq, Sk]. True is visible. It is read in place, and tiles that it hides "
    "are skipped.",
    "bias": "Float, which broadcasts to [B, Hq, Sq, Sk]. It is added to the logits after the softcap, may hold -inf, "
    "and gets a gradient of its own shape.",
    "dropout": "The share of the weights that is dropped after the softmax. The rest are scaled up. The LSE is that "
    "without dropout.",
    "seed": "An int or a 0-d integer array, the same on all ranks. It fixes which weights are dropped, in either "
    "framework and on any number of ranks. JAX needs it. PyTorch otherwise draws one from the default generator of "
    "the group's first rank.",
    "block_mask": "Bool [B or 1, Hq or 1, ceil(Sq / block_size), ceil(Sk / block_size)]: which blocks are computed.",
    "block_indices": "Integer [B, Hkv, Sq, top_k]: the blocks of keys that each query sees, in any order. An index out "
    "of range selects nothing, and a repeated one counts once. It excludes `block_mask`, and makes 64 the "
    "default `block_size`.",
    "block_size": "The tokens in a block, 64 or 128.",
    "sinks": "Float [Hq]: one more logit in each softmax's denominator and in the LSE, without a value. "
    "It gets a gradient.",
    "key_bias": "Float [B, Sk, Hb], where Hb is 1, Hkv or Hq. It is added to each key's logits after the softcap, "
    "and gets a gradient. Under -2^26, it hides the key.",
    "return_lse": "Also returns the LSE, which is the natural log of each softmax's denominator: fp32 [B, Hq, Sq].",
    "deterministic": "Makes the gradients repeat bit for bit. Without it, the last bits of q's may vary on a GPU.",
    "backend": '"gluon", "triton", "cudnn", "flash", "portable" or "auto". Left out, it follows `XKERN_BACKEND`.',
    "seq_len": "The tokens from this global position on are padding.",
    "joint_len": "The last rows are text that every rank holds, and that is seen once. Its gradient is the sum of the "
    "ranks' gradients, whose shares depend on the strategy.",
    "strategy": '"ring", "ulysses", "all_gather", "hybrid" or "auto". It changes only speed and memory.',
    "ulysses_size": "How many adjacent ranks swap heads in the hybrid. It divides the number of ranks. Left out, the "
    "cost model picks one.",
    "wire": "An 8-bit format of `quantize`, in which k and v travel.",
    "sparse": "A dict of `estimate_block_mask`'s keywords. The call then estimates its own `block_mask`. `causal` and "
    "`block_size` default to the call's, and `segment_ids` are the call's.",
    "mesh": "The mesh of devices.",
    "spec": "The `PartitionSpec` of q, which an Auto axis does not show under `jit`. Left out, it is guessed.",
    "order": 'With "ring", the arrays and the result are in `to_ring_order`\'s order, and not in the "natural" one.',
}
_MASKS = (
    "A query sees the keys that all masks allow. If there are none, it gives 0, an LSE of -inf (or its sink) and zero "
    "gradients. A masked value still meets a weight of 0, so an inf or a NaN in one document's v can make its "
    "neighbours NaN, as it does in FlashAttention. Only padding may hold anything."
)
_GLOBAL_MASK = {"block_mask": f"{_ATTENTION['block_mask']} It is global, in natural order, with any text blocks last."}

attention = _describe(_MASKS, **_ATTENTION)
attention_over_ranks = _describe(
    f"q, k, v, `segment_ids` and `key_bias` are this rank's shards. Masks speak of global positions.\n\n{_MASKS}",
    **_ATTENTION | _GLOBAL_MASK,
)
attention_over_mesh = _describe(
    _MASKS, **_ATTENTION | _GLOBAL_MASK, axis_name="The mesh axis that the sequence is spread over, or a tuple of axes."
)
cached_attention = _describe(
    "The slots may be in any order. An empty one may hold anything, NaN included. Asking for a gradient raises.",
    **_ATTENTION
    | {
        "q_positions": "Integer [B, Sq]. A query with a negative position is padding, and gives 0.",
        "k_positions": "Integer [B, Sk]: the position that each slot holds. A negative one marks an empty slot.",
        "page_table": "Integer [B, P]. k and v are then [pages, page_size, Hkv, D], and a sequence's slots are those "
        "of its P pages in turn. A negative entry is an empty page. With several pages, 16 divides `page_size`.",
        "window": "`(left, 0)`: a query sees only the positions at most `left` before its own.",
        "sinks": "Float [Hq]: one more logit in each softmax's denominator and in the LSE, without a value.",
        "key_bias": "Float [B, Sk, Hb], where Hb is 1, Hkv or Hq. It is added to each slot's logits after the softcap.",
    },
)
ring_order = _describe(
    "",
    x="The global array.",
    world_size="The number of ranks.",
    axis="The axis of the tokens.",
    pad_value="What fills the end, up to a length that the layout can split.",
    seq_len="The length before padding. Left out, the padding stays.",
)

_SEQUENTIAL = {
    "segment_ids": "Integer [B, S]. A document is a run of equal ids, and the first one continues `initial_state`. A "
    "negative id is padding, which gives 0 and may hold anything.",
    "return_state": "Also returns the state after the last real token, from which a later call goes on.",
    "layout": 'Which tokens a rank holds: "contiguous" or "zigzag".',
    **{name: _ATTENTION[name] for name in ("seq_len", "mesh", "spec", "order")},
}
_SHARES = (
    "Every float argument and both states have gradients. Over ranks, those of what all ranks hold add up to the "
    "whole, and so do the ranks' gradients for a returned state."
)
recurrence = _describe(
    "For each token: `S = exp(g) * S`, then `S += outer(k, u)`, and the output is `scale * q @ S`. The delta rule has "
    f"`u = beta * (v - k @ S)`, and linear attention `u = v`.\n\n{_SHARES}",
    **_SEQUENTIAL,
    q="The queries, [B, S, Hk, K]. K is at most 256.",
    k="The keys, shaped like `q`.",
    v="The values, [B, S, H, V]. V is at most 256, and head h reads key head `h // (H / Hk)`.",
    g="The natural log of the decay, [B, S, H]. It is at most 0, and may be -inf. The delta rule also takes one for "
    "each channel of the keys, [B, S, H, K].",
    beta="How strongly each token writes, [B, S, H], from 0 to 2.",
    scale="The factor on the output, `K ** -0.5` by default.",
    normalize_qk="First divides q and k by `sqrt(sum(x ** 2) + 1e-6)`.",
    initial_state="fp32 [B, H, K, V]. Left out, it is zero.",
)
conv = _describe(
    f"Inputs that are padding, or of another document, count as zero.\n\n{_SHARES}",
    **_SEQUENTIAL,
    x="The inputs, [B, S, C].",
    weight="[C, W]. The Triton kernels take a W of up to 8.",
    bias="[C].",
    activation='None or "silu".',
    initial_state="[B, W - 1, C]: the inputs before the first real token. Left out, they are zero. The returned state "
    "has the dtype of `x`.",
)

lse_merge = _describe(
    "An LSE is the log of a softmax's denominator. One of -inf or +inf marks an empty part, whose output is ignored. "
    "If all parts are empty, the result is 0 and -inf.",
    out_a="One part's output, [..., S, H, D]. The result has the promoted dtype of both outputs.",
    lse_a="Its LSE, in fp32.",
    out_b="The other part's output.",
    lse_b="Its LSE, in fp32.",
    outs="The parts' outputs, [parts, ..., S, H, D].",
    lses="Their LSEs, in fp32.",
    out="The running output, [..., S, H, D].",
    lse="Its LSE, in fp32.",
    block_out="The new part's output.",
    block_lse="Its LSE, in fp32.",
    lse_layout='An LSE is [..., H, S] for "hs", and [..., S, H] for "sh".',
    log_base="The base of the LSEs' logarithm.",
)
addcmul = _describe(
    "Types promote by the framework's rule, and fp64 computes in fp64. Integer and complex operands take the "
    "framework's own arithmetic.",
    input="What is added to.",
    tensor1="One factor.",
    tensor2="The other factor.",
    value="A number. One that the dtype cannot hold raises.",
    out="Where the result goes. It may be an input. A partial overlap or an expanded tensor raises.",
)
mean_pool = _describe(
    "A sequence of length L has `max(0, (L - kernel_size) // stride + 1)` windows. M is that count for `max_seqlen`.",
    x="The sequences, packed one after the other: [N, ...].",
    cis_score="The sequences' scores, packed one after the other: [N, H].",
    cu_seqlens="Integer [B + 1]: where each sequence starts, and where the last one ends.",
    max_seqlen="No sequence is longer than this. It is under 2^31, and the result has at most 2^36 elements.",
    kernel_size="The tokens in a window.",
    stride="The tokens from one window's start to the next one's.",
    keep_tail="Adds one short window for the tokens that remain, divided by their count.",
    fill="What stands where a sequence has no such window.",
)

_QUANTIZED = {
    "format": '"int8", "e4m3", "e5m2", "hif8", "int4", "mxfp8_e4m3", "mxfp8_e5m2" or "mxfp4".',
    "data": "The codes, as `quantize` returns them.",
    "scales": "Their scales. MX scales may also come as [..., H / 64, 2], or in the framework's E8M0 type.",
    "op": '"sum" or "mean".',
    "async_op": "Returns a handle, whose `wait()` gives the result. On a CPU the call runs at once.",
    "transport": '"collective", "peer" for symmetric memory within one host, or "auto", which is "collective".',
}
quantize = _describe(
    "There is no gradient.",
    **_QUANTIZED,
    x="Floats, [..., H]. The format's group divides H.",
    scale_rounding='With "ceil" nothing clips. "floor" is the OCP rule, and is for the MX formats only.',
    dtype="The result's dtype: fp16, bf16 or fp32.",
)
quant_reduce_scatter = _describe(
    "",
    **_QUANTIZED | {"data": "The codes of an array [BS, H] or [B, S, H], as `quantize` returns them."},
    out_dtype="The result's dtype: fp16, bf16 or fp32.",
)
collective = _describe(
    "The gradient is that of the exact collective.",
    **_QUANTIZED,
    x="Floats of any shape. In JAX it may be a pytree, whose leaves travel together.",
    residual="fp32, shaped like `x`. The call then sends `x + residual` and returns `(result, new_residual)`, where "
    "the new residual is what quantizing lost. Residuals have no gradient.",
)

estimate_block_mask = _describe(
    'It takes a softmax over a coarse grid, and sums that by block. "antidiagonal" scores each cell of `stride` x '
    '`stride` tokens by one antidiagonal, and "mean_pool" each block by its mean query and key. With `segment_ids`, a '
    "document keeps its first block, and every block that it shares with another document or with padding.\n\n"
    "A threshold of 1 keeps every visible block, and so do scores that are not finite. There is no gradient.",
    **{name: _ATTENTION[name] for name in ("q", "k", "causal", "segment_ids")},
    method='"antidiagonal", or "mean_pool", which is cheaper and blind to a single heavy token.',
    threshold="The share of each query block's estimated weight that is kept.",
    stride='For "antidiagonal" only: the tokens along a cell that gets one score. It divides `block_size`.',
    block_size="The tokens in a block, 64 or 128.",
)
density = _describe(
    "",
    mask="Bool or integer [B, H, Qb, Kb], with an entry for each block of queries and of keys.",
    causal="Block (i, j) counts only where `j <= i + q_offset`.",
    q_offset="The blocks that come before the first query, as in a chunk of a prefill. Left out, it is "
    "Kb - Qb, as in `attention`; only `DensityObserver.record` then takes 0, as nano-vllm does.",
    layer_id="The layer that the record belongs to.",
    block_indices="Integer [B, Hkv, Sq, top_k], as `nosa_select_blocks` returns them.",
    k_length="The number of keys.",
    block_size="The tokens in a block.",
)
select_topk = _describe(
    "This is DeepSeek's indexer. The fp32 score of key s for query t is `sum_h weights[t, h] * relu(q[t, h] . k[s])`. "
    "Ties go to the lower key, and NaN is the best score. There is no gradient.",
    q="The indexer's queries, [B, Sq, H, D]. D is at most 256.",
    k="Its keys, [B, Sk, D], which all heads share.",
    weights="Float [B, Sq, H].",
    first="Integer [B, Sq]: the first key that each query may choose.",
    last="Integer [B, Sq]: one past the last such key. For causal attention it is the query's position plus 1.",
    top_k="How many keys each query gets.",
)
topk_attention = _describe(
    "A query without keys gives zeros, and an LSE of -inf. On a GPU the gradients of k and v are summed in any order, "
    "so their last bits vary. All other results repeat bit for bit.",
    q="The queries, [B, Sq, Hq, D]. D is at most 576.",
    k="The keys, [B, Sk, Hkv, D]. Hkv divides Hq.",
    v="The values, [B, Sk, Hkv, Dv], with Dv at most 512. Or None, with `value_size`.",
    indices="Integer [B, Sq, T]: each query's keys, for all its heads, in any order. An entry outside `[0, Sk)` is "
    "empty, and a repeated one counts each time.",
    value_size="The values are this many first channels of k, as in absorbed latent attention. k gets both gradients.",
    scale="The factor of the logits. Left out, it is `D ** -0.5`.",
    **{name: _ATTENTION[name] for name in ("sinks", "return_lse")},
)
nosa_select_blocks = _describe(
    "k and the bias are pooled over the whole windows of `mean_pool`, and a query sees those that end at or before it. "
    "A window's weight is its softmax among those, summed over the heads of a group, which choose together. A block "
    "scores the maximum of the windows that overlap it, once by weight and once by bias. The best `query_top_k` by "
    "weight are taken, and then the best by bias.\n\n"
    "Scores are fp32, and NaN counts as the largest finite one. Ties go to the lower block. It holds about 256 MiB of "
    "scores at a time, and compiles again each time the blocks double beyond 1,024. There is no gradient.",
    **{name: _ATTENTION[name] for name in ("k", "scale")},
    q="The queries, [B, Sq, Hq, D]. They are the last of the tokens.",
    key_bias="Float [B, Sk, Hkv]: each key's learned importance.",
    top_k="How many blocks each query gets.",
    query_top_k="How many of those the query chooses by the pooled keys. The bias chooses the rest.",
    init_blocks="How many first blocks are always chosen.",
    local_blocks="How many blocks up to the query's own are always chosen.",
    kernel_size="The tokens in a window of the pooling.",
    stride="The tokens from one window's start to the next one's.",
    block_size="The tokens in a block.",
    pooled="`mean_pool` of k and of `key_bias`, which are then not read. It has exactly the windows of k's length.",
)

sequence_parallel = _describe(
    "Every rank of the group makes one, with the same arguments.",
    **{name: _ATTENTION[name] for name in ("strategy", "ulysses_size", "wire")},
    group="A process group or a 1-D `DeviceMesh`. Left out, it is all ranks.",
    layout=f'{_COMMON["layout"]} Left out, `enable` chooses, and the other methods are "contiguous".',
)
enable = _describe(
    "",
    model="A transformers model or a diffusers transformer, also inside a wrapper such as peft's or DDP's. Or a "
    "diffusers pipeline, for every transformer in it.",
    trainer="A `transformers.Trainer`, or one of TRL's.",
    keep_logits="With `labels`, a language model computes its loss in chunks of tokens, and its `logits` and "
    "`router_logits` are None. This keeps them, whole on every rank and with their gradient.",
    keep_attention="Checkpointing keeps attention's output and LSE, so that attention's forward pass runs once. They "
    "are offloaded when the checkpoints are.",
    mlp_tile="A layer's MLP and norms run, and are recomputed, this many tokens at a time.",
    sparse="The keywords of `estimate_block_mask`. It makes a language model's prefills block-sparse, or a diffusion "
    "model's self-attention. For the latter, the key `dense_steps` leaves that many denoising steps dense.",
    plan="Where a diffusers transformer's tokens are split and gathered, in the form of diffusers' `_cp_plan`. It "
    "replaces the model's own.",
)
model_hook = _describe(
    "",
    model="The model, after it has been sharded or wrapped.",
    format=_QUANTIZED["format"],
    error_feedback="Adds what one step's quantization lost to the next step's gradients. The call then returns that "
    "state, which each rank saves and restores with `state_dict` and `load_state_dict`.",
)
