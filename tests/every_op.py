"""One call of each op at GPU-like sizes, for either front-end's API."""

import numpy as np

from xkern.attention.block import ResultAndGrad
from xkern.attention.spec import Operands, Spec
from xkern.parallel import attention
from xkern.parallel.communicator import Communicator


class Mirror(Communicator):
    size = 2

    def all_gather(self, piece):
        return piece[np.zeros(2, int)]


def calls(api, array, formats):
    """Yields `(function, arguments, differentiable)`. `array(shape, dtype)` makes an argument."""
    q, k, lse = (
        array((2, 512, 4, 128), "bfloat16"),
        array((2, 512, 2, 128), "bfloat16"),
        array((2, 4, 512), "float32"),
    )
    ids, mask = array((2, 512), "int32"), array((2, 4, 4, 4), "bool")
    learned = {"sinks": array((4,), "float32"), "key_bias": array((2, 512, 2), "float32")}
    x, row, bounds = array((512, 1024), "bfloat16"), array((1, 1024), "bfloat16"), array((3,), "int32")
    step = array((2, 1, 4, 128), "bfloat16")
    yield lambda q, k, v: api.attention(q, k, v, causal=True), (q, k, k), True
    yield (
        lambda q, k, v: api.ring_attention(
            q, k, v, softcap=9.0, segment_ids=ids, block_mask=mask, joint_len=128, **learned
        ),
        (q, k, k),
        True,
    )
    yield lambda q, k, v: api.cached_attention(q, k, v, ids[:, :1], ids, **learned), (step, k, k), False
    pairs = array((2, 1, 512, 512), "bool"), array((1, 4, 512, 512), "bfloat16")
    yield (
        lambda q, k, bias: api.attention(q, k, k, mask=pairs[0], bias=bias, dropout=0.1, seed=1),
        (q, k, pairs[1]),
        True,
    )
    pages, table = array((70, 16, 2, 128), "bfloat16"), array((2, 32), "int32")
    for queries in (step, q):
        yield (
            lambda q, k: api.cached_attention(q, k, k, ids[:, : q.shape[1]], ids, page_table=table),
            (queries, pages),
            False,
        )
        yield (
            lambda q, k: api.attention(q, k, k, block_indices=api.nosa_select_blocks(q, k, k[..., 0])),
            (queries, k),
            queries is q,
        )
    gates, state = array((2, 512, 4), "float32"), array((2, 4, 128, 128), "float32")
    for g in (gates, array(q.shape, "float32")):
        options = {"segment_ids": ids, "initial_state": state, "normalize_qk": True}
        yield lambda k, v, g, options=options: api.gated_delta_rule(k, k, v, g, gates, **options), (k, q, g), True
    yield lambda k, v: api.linear_attention(k, k, v), (k, q), True
    one_head = array((1, 4096, 1, 128), "bfloat16"), array((1, 4096, 1), "float32")  # which is cut into segments
    yield lambda x, g: api.gated_delta_rule(x, x, x, g, g, normalize_qk=True), one_head, True
    yield lambda x: api.gated_delta_rule(x, x, x, gates[:, :1], gates[:, :1], initial_state=state), (step,), False
    taps = array((2, 512, 1024), "bfloat16"), array((1024, 4), "bfloat16"), row[0]
    yield lambda *x: api.causal_conv(*x, activation="silu", segment_ids=ids, initial_state=taps[0][:, :3]), taps, True
    latent = array((2, 512, 64, 576), "bfloat16"), array((2, 512, 1, 576), "bfloat16"), array((2, 512, 64), "int32")
    yield lambda q, k: api.topk_attention(q, k, None, latent[2], value_size=512), latent[:2], True
    yield lambda q, k: api.topk_attention(q[:, :1], k, None, ids[:, None], value_size=512), latent[:2], False
    yield lambda q, k: api.select_topk(q, k[:, :, 0], gates, ids, ids, 64), (q, k), False
    yield lambda *parts: api.lse_merge(*parts)[0], (array(q.shape, "float32"), lse, q, lse), True
    yield api.addcmul, (row, x, row), True
    yield lambda x: api.mean_pool(x, bounds, 300), (x,), True
    yield lambda x: api.mean_pool(x, bounds, 300, kernel_size=300), (x,), True
    yield lambda x: api.nosa_mean_pooling(x, bounds, 300), (array((512, 64), "bfloat16"),), True
    yield lambda q, k: api.block_density(api.estimate_block_mask(q, k, segment_ids=ids)), (q, k), False
    for name in formats:
        yield lambda x, name=name: api.all_reduce(x, name), (x,), False
    yield lambda x: api.dequantize(*api.quantize(x, "e4m3"), "e4m3"), (x,), False


def swaps(fw, array):
    """The kernels around the transfers, from the shared code, since a front-end would need real ranks."""
    q, k = array((2, 512, 4, 128), "bfloat16"), array((2, 512, 1, 128), "bfloat16")
    spec, lse = Spec(strategy="ulysses", layout="zigzag", joint_len=128), array((2, 4, 512), "float32")
    grads = attention.backward(fw, Mirror(), Operands(q, k, k), spec, ResultAndGrad(q, lse, q, None))
    ids, cached_spec = array((2, 512), "int32"), Spec(causal=True, positions=True)
    return grads, attention.forward(fw, Mirror(), Operands(q[:, :1], k, k, ids[:, :1], ids), cached_spec)


def unit_calls(api, array):
    """Sizes and options of 1, which jax-triton turns from scalars into constants."""
    q, lse, bounds = array((1, 1, 1, 16), "bfloat16"), array((1, 1, 1), "float32"), array((2,), "int32")
    one, two = array((1, 1), "float32"), array((2, 2), "float32")
    masks = {"segment_ids": array((1, 1), "int32"), "block_mask": array((1, 1, 1, 1), "bool")}
    masks |= {"sinks": array((1,), "float32"), "key_bias": lse}
    yield lambda x: api.mean_pool(x, bounds, 1, kernel_size=257, stride=1, keep_tail=True, fill=1), (one,), True
    yield lambda q: api.ring_attention(q, q, q, seq_len=1, sinks=masks["sinks"]), (q,), True
    yield lambda q: api.attention(q, q, q, scale=1, softcap=1, **masks), (q,), True
    pairwise = {"mask": masks["block_mask"], "dropout": 0.5 + 2**-32, "seed": 1, "block_mask": masks["block_mask"]}
    yield lambda q, bias: api.attention(q, q, q, bias=bias, **pairwise), (q, one), True
    yield (
        lambda q: api.cached_attention(q, q, q, *[masks["segment_ids"]] * 2, page_table=masks["segment_ids"]),
        (q,),
        False,
    )
    yield lambda q: api.attention(q, q, q, scale=1), (array((1, 2, 1, 16), "float32"),), True
    sizes = dict.fromkeys(("top_k", "query_top_k", "local_blocks", "kernel_size", "stride", "scale"), 1)
    yield lambda q: api.attention(q, q, q, block_indices=api.nosa_select_blocks(q, q, lse, **sizes)), (q,), True
    yield lambda q: api.cached_attention(q, q, q, *[masks["segment_ids"]] * 2, key_bias=lse), (q,), False
    yield lambda outs, lses: api.lse_merge_many(outs, lses, log_base=2)[0], (q, lse), True
    yield api.addcmul, (one, one, one), True
    yield lambda q: api.topk_attention(q, q, q, masks["segment_ids"][None], scale=1), (q,), True
    yield lambda q: api.select_topk(q, q[0], lse, *[masks["segment_ids"]] * 2, 1), (q,), False
    yield lambda q: api.gated_delta_rule(q, q, q, lse, lse, scale=1, segment_ids=masks["segment_ids"]), (q,), True
    yield lambda x, weight: api.causal_conv(x, weight, initial_state=x), (lse, array((1, 2), "float32")), True
    yield api.addcmul, (array((2, 1, 2, 1, 2), "float32"), array((2, 1, 2, 1), "float32"), two), True
    yield lambda x: api.mean_pool(x, bounds, 1, kernel_size=1, keep_tail=True, fill=1), (one,), True
    yield lambda x: api.nosa_mean_pooling(x, array((3,), "int32"), 1, 1, 1), (one,), True
    yield (
        lambda q: api.block_density(api.estimate_block_mask(q, q, method="mean_pool", threshold=1), q_offset=1),
        (q,),
        False,
    )
    yield lambda x: api.all_reduce(x, "mxfp4", op="mean"), (one,), False
