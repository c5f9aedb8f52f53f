"""One step of the backward pass: 64 keys of a warpgroup against one tile of queries. Rows are keys."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from xkern.kernels.attention.dropout import boosted
from xkern.kernels.attention.hopper import edges, jobs, pairs, query_sums
from xkern.kernels.attention.scores import capped, score_grads, weights_again
from xkern.kernels.hopper import pipes, tiles
from xkern.kernels.hopper.instructions import give_turn, take_turn
from xkern.kernels.hopper.pipes import acquire, claim, only_slot, publish, release, slot_of
from xkern.kernels.hopper.tiles import as_factors, matrix, span_count, start_row_products


class Kept(NamedTuple):
    """What stays the same over a walk."""

    received: Any  # the job's count in the mailbox
    sides: Any
    band: Any
    scaling: Any
    bias: Any
    draws: Any


class ScoreGrads(NamedTuple):
    """Both warpgroups' dS of two steps, and the way out for each one's dQ."""

    tiles: Any
    staging: Any


class Scores(NamedTuple):
    """What warpgroup 0 hands to warpgroup 1, where heads are too wide for one to hold both dK and dV."""

    tiles: Any
    pipe: Any


@gluon.jit
def make_exchange(q, q_sums, cfg: gl.constexpr):
    if cfg.wants_queries:
        both = gl.allocate_shared_memory(q.dtype, [2, 128, cfg.block_n], gl.NVMMASharedLayout(128, 16))
        staging = query_sums.make_staging(q_sums, 64), query_sums.make_staging(q_sums, 32 if cfg.half_square else 64)
        exchange = ScoreGrads(both, staging)
    elif cfg.block_m == 64:
        scores = gl.allocate_shared_memory(gl.float32, [2, 64, 64], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
        exchange = Scores(scores, pipes.make_pipe(2, 1))
    else:
        exchange = gl.to_tensor(0)
    return exchange


@gluon.jit
def first_key(job, GROUP: gl.constexpr, cfg: gl.constexpr):
    return job.tile * cfg.block_m + GROUP * (cfg.block_m - 64)


@gluon.jit
def _mask_words(shared, slot, GROUP: gl.constexpr, cfg: gl.constexpr):
    return pairs.mask_words(shared.pairs, shared.staged, slot, GROUP * (cfg.block_m - 64), cfg)


@gluon.jit
def _draws(shared, slot, kept, cfg: gl.constexpr):
    return pairs.pair_draws(shared.staged, slot, kept.draws, tiles.zero_product(cfg.block_n), cfg)


@gluon.jit
def _weights(scores, words, shared, slot, kept, GROUP: gl.constexpr, cfg: gl.constexpr):
    flags = pipes.get(shared.flags.index(slot))
    shift = shared.shifts.index(slot).load(tiles.columns_of(cfg.block_n))[None, :]
    weights = weights_again(scores, shift, kept.bias, kept.scaling, cfg)
    if flags >= 0:
        job = jobs.read(shared.mailbox, kept.received)
        weights = edges.masked_edge(
            weights, 0.0, flags, words, kept.sides, job.batch, first_key(job, GROUP, cfg), kept.band, cfg
        )
    return weights


@gluon.jit
def _deltas(shared, slot, cfg: gl.constexpr):
    return shared.deltas.index(slot).load(tiles.columns_of(cfg.block_n))[None, :]


@gluon.jit
def _start_query_grad(shared, count, GROUP: gl.constexpr, cfg: gl.constexpr):
    """A warpgroup's half of a step's dQ, over all 128 keys: half of the channels, or half of the queries."""
    both, keys = shared.exchange.tiles.index(slot_of(count, 2)), matrix(shared.k[0], only_slot(count))
    if cfg.block_n == 64:
        left, right = both.permute([1, 0]), keys.slice(GROUP * 64, 32 if GROUP and cfg.half_square else 64, 1)
    else:
        left, right = both.slice(GROUP * 64, 64, 1).permute([1, 0]), keys
    return warpgroup_mma(left, right, tiles.zero_product(right.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def _stage_query_grad(q_grad, shared, count, first, GROUP: gl.constexpr):
    if GROUP == 1 or count != first:
        query_sums.stage(shared.exchange.staging[GROUP], count + GROUP - 1, q_grad)


@gluon.jit
def _start_key_grads(factors, shared, slot, k_sums):
    growing = ()
    for part in gl.static_range(len(k_sums)):
        growing += (warpgroup_mma(factors, matrix(shared.q[part], slot), k_sums[part], is_async=True),)
    return growing


@gluon.jit
def _factors(coming_scores, coming_grads, bias_sum, shared, count, kept, GROUP: gl.constexpr, cfg: gl.constexpr):
    """The weights and dS, from the two products that have been started."""
    slot = slot_of(count, cfg.stages)
    words = _mask_words(shared, slot, GROUP, cfg)
    LATER: gl.constexpr = span_count(cfg.v_dim, shared.v[0].shape[4])
    scores = capped(warpgroup_mma_wait(LATER, deps=[coming_scores]), kept.scaling, cfg)
    weights = _weights(scores, words, shared, slot, kept, GROUP, cfg)
    if cfg.dropped:
        weight_grads = warpgroup_mma_wait(0, deps=[coming_grads]) * shared.pairs.boost
        draws = _draws(shared, slot, kept, cfg)
        logit_grads = weights * (pairs.dropped(weight_grads, draws, shared.pairs, cfg) - _deltas(shared, slot, cfg))
        weights = pairs.dropped(weights, draws, shared.pairs, cfg)
    elif cfg.block_n == 64 and not (cfg.capped or cfg.biased):  # there are registers to load these during the wait
        delta = _deltas(shared, slot, cfg)
        logit_grads = weights * (warpgroup_mma_wait(0, deps=[coming_grads]) - delta)
    else:
        logit_grads = weights * (warpgroup_mma_wait(0, deps=[coming_grads]) - _deltas(shared, slot, cfg))
    if cfg.biased:
        bias_sum += gl.sum(logit_grads, 1)
    narrow_grads = score_grads(logit_grads, scores, cfg).to(shared.k[0].dtype)
    factors = as_factors(weights, shared.grad[0]), as_factors(narrow_grads, shared.q[0])
    if cfg.wants_queries:
        shared.exchange.tiles.index(slot_of(count, 2)).slice(GROUP * 64, 64).store(narrow_grads)
        fence_async_shared()
    return factors, bias_sum


@gluon.jit
def _turn(sums, factors, shared, count, first, kept, GROUP: gl.constexpr, LAST: gl.constexpr, cfg: gl.constexpr):
    """Five products with no gap between them: dQ, dV and dK of this step, and the scores and dP of the next.

    Warpgroup 0 is half a step ahead, so its dQ is that of the step before. The turns also guard the exchange.
    """
    k_sums, v_sum, bias_sum = sums
    slot, only = slot_of(count, cfg.stages), only_slot(count)
    take_turn(GROUP)
    if cfg.wants_queries:
        coming = _start_query_grad(shared, count + GROUP - 1, GROUP, cfg)
    v_growing = warpgroup_mma(factors[0], matrix(shared.grad[0], slot), v_sum, is_async=True)
    if cfg.wants_queries and not LAST:
        _stage_query_grad(warpgroup_mma_wait(1, deps=[coming]), shared, count, first, GROUP)
    k_growing = _start_key_grads(factors[1], shared, slot, k_sums)
    if LAST:
        if cfg.wants_queries:  # with a partial wait in the last turn, ptxas serializes every product
            q_grad = warpgroup_mma_wait(0, deps=[coming])
        give_turn(1 - GROUP)
        if cfg.wants_queries:
            _stage_query_grad(q_grad, shared, count, first, GROUP)
    if not LAST:
        following = acquire(shared.pipe, count + 1)
        coming_scores = start_row_products(shared.k, only, GROUP * 64, shared.q, following, cfg.dim)
    LATER: gl.constexpr = 0 if LAST else span_count(cfg.dim, shared.k[0].shape[4])
    finished = warpgroup_mma_wait(LATER, deps=k_growing + (v_growing, factors[0], factors[1]))
    # With two stages of short steps, the next load would come late.
    RELEASES_EARLY: gl.constexpr = cfg.stages == 2 and cfg.block_n == 64
    if RELEASES_EARLY:
        release(shared.pipe, slot)
    if not LAST:
        coming_grads = start_row_products(shared.v, only, GROUP * 64, shared.grad, following, cfg.v_dim)
        give_turn(1 - GROUP)
    if cfg.wants_queries and (GROUP == 1 or count != first):  # after the turn, since its fence would leave a gap
        query_sums.announce(shared.exchange.staging[GROUP])
    if not RELEASES_EARLY:
        release(shared.pipe, slot)
    if not LAST:
        factors, bias_sum = _factors(coming_scores, coming_grads, bias_sum, shared, count + 1, kept, GROUP, cfg)
    return (finished[: cfg.parts], finished[cfg.parts], bias_sum), factors


@gluon.jit
def walk(sums, shared, count, steps, first, kept, GROUP: gl.constexpr, cfg: gl.constexpr):
    """Adds at least one step to the sums for dK, dV and the bias. `first` is the count at which the job began."""
    slot, only = acquire(shared.pipe, count), only_slot(count)
    coming_scores = start_row_products(shared.k, only, GROUP * 64, shared.q, slot, cfg.dim)
    coming_grads = start_row_products(shared.v, only, GROUP * 64, shared.grad, slot, cfg.v_dim)
    factors, bias_sum = _factors(coming_scores, coming_grads, sums[2], shared, count, kept, GROUP, cfg)
    sums = (sums[0], sums[1], bias_sum)
    for step in range(steps - 1):
        sums, factors = _turn(sums, factors, shared, count + step, first, kept, GROUP, False, cfg)
    return _turn(sums, factors, shared, count + steps - 1, first, kept, GROUP, True, cfg)[0]


@gluon.jit
def catch_up(shared, count, first, cfg: gl.constexpr):
    """Warpgroup 0's dQ of a job's last step."""
    take_turn(0)
    if cfg.wants_queries and count != first:
        q_grad = warpgroup_mma_wait(0, deps=[_start_query_grad(shared, count - 1, 0, cfg)])
        query_sums.stage(shared.exchange.staging[0], count - 1, q_grad)
        query_sums.announce(shared.exchange.staging[0])


@gluon.jit
def value_step(v_sum, shared, count, kept, cfg: gl.constexpr):
    slot = acquire(shared.pipe, count)
    coming = start_row_products(shared.k, only_slot(count), 0, shared.q, slot, cfg.dim)
    words, handed = _mask_words(shared, slot, 0, cfg), claim(shared.exchange.pipe, count)
    scores = capped(warpgroup_mma_wait(0, deps=[coming]), kept.scaling, cfg)
    shared.exchange.tiles.index(handed).store(scores)
    publish(shared.exchange.pipe, handed)
    weights = _weights(scores, words, shared, slot, kept, 0, cfg)
    factors = as_factors(pairs.dropped(weights, _draws(shared, slot, kept, cfg), shared.pairs, cfg), shared.grad[0])
    growing = warpgroup_mma(factors, matrix(shared.grad[0], slot), v_sum, is_async=True)
    v_sum, factors = warpgroup_mma_wait(0, deps=[growing, factors])
    release(shared.pipe, slot)
    return v_sum


@gluon.jit
def key_step(k_sums, bias_sum, shared, count, kept, cfg: gl.constexpr):
    slot = acquire(shared.pipe, count)
    coming = start_row_products(shared.v, only_slot(count), 0, shared.grad, slot, cfg.v_dim)
    words, handed = _mask_words(shared, slot, 1, cfg), acquire(shared.exchange.pipe, count)
    scores = shared.exchange.tiles.index(handed).load(tiles.product_layout(64))
    release(shared.exchange.pipe, handed)
    weights, delta = _weights(scores, words, shared, slot, kept, 1, cfg), _deltas(shared, slot, cfg)
    weight_grads = boosted(warpgroup_mma_wait(0, deps=[coming]), shared.pairs.boost, cfg)
    logit_grads = weights * (pairs.dropped(weight_grads, _draws(shared, slot, kept, cfg), shared.pairs, cfg) - delta)
    if cfg.biased:
        bias_sum += gl.sum(logit_grads, 1)
    factors = as_factors(score_grads(logit_grads, scores, cfg), shared.q[0])
    finished = warpgroup_mma_wait(0, deps=_start_key_grads(factors, shared, slot, k_sums) + (factors,))
    release(shared.pipe, slot)
    return finished[: cfg.parts], bias_sum
