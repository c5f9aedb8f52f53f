"""A language model's loss, in chunks of this rank's tokens.

Each chunk is a call of the model's own `forward`, whose backbone hands back the chunk's hidden states. So the head, its
adapters, its softcap and its loss are the model's, or those of TRL or Liger.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_api._runtime import compat
from torch_api.hooks.transformers import fsdp, probe, tiles
from torch_api.hooks.transformers.call import Call, within
from torch_api.hooks.transformers.tokens import Tokens
from torch_api.hooks.trials import without_traces
from torch_api.hooks.wrappers import tensors_among
from xkern.launch.plan import cdiv

STAND_IN = "xkern_stand_in"  # a keyword, since a recomputed chunk would find no global
CHUNK_LOGITS = 2**27
_IGNORED = -100


class Rule(NamedTuple):
    """The loss is a mean over the labelled tokens."""

    shift: int  # 1 if a token predicts the next one's label
    follows_count: bool  # whether `num_items_in_batch` takes the place of their number
    least_count: int  # 1 if the mean of no token is 0, and not NaN
    has_logits: bool  # without them, the model works in chunks itself
    balances: bool  # whether it adds a balancing loss for its experts


class StandIn:
    """A backbone's outputs, of which any other than these is None."""

    def __init__(self, hidden: Tensor, router_logits: Any = None, replaces: Any = None) -> None:
        self.last_hidden_state, self.router_logits, self.replaces, self.uses = hidden, router_logits, replaces, 0

    def use(self) -> "StandIn":
        self.uses += 1
        return self

    def keys(self) -> list[str]:
        return ["last_hidden_state"] + ["router_logits"] * bool(self.router_logits)

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if isinstance(key, str) else (self.last_hidden_state,)[key]

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def for_two_tokens(given: Mapping[str, Any], scalars: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that change when the head gets two tokens."""
    changes: dict[str, Any] = {"output_router_logits": False} if scalars.get("output_router_logits") else {}
    labels = [name for name in ("labels", "shift_labels") if given.get(name) is not None]
    return changes | {name: given[name].new_zeros(len(given[name]), 2) for name in labels} | {"return_dict": True}


def chunk_count(model: Any, tokens: int) -> int:
    return max(cdiv(tokens * model.config.get_text_config().vocab_size, CHUNK_LOGITS), 1)


def in_chunks(
    model: Any,
    rule: Rule,
    tokens: Tokens,
    router_logits: Sequence[Tensor] | None,
    given: Mapping[str, Any],
    scalars: Mapping[str, Any],
    count: int | None,
    forward: Callable[..., Any],
    hidden: Tensor,
) -> dict[str, Tensor]:
    """The outputs of the model's head but for its logits, whole. `count` overrides the number of chunks."""
    ignored, is_shifted = scalars.get("ignore_index", _IGNORED), given.get("shift_labels") is not None
    labels = given["shift_labels"] if is_shifted else pad(given["labels"], (-rule.shift, rule.shift), value=ignored)
    targets = torch.where(tokens.is_real.to(labels.device), tokens.shard(labels, 1), ignored)
    options = {**scalars, "output_router_logits": False} if scalars.get("output_router_logits") else scalars

    def chunk(hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Sums, and results for each token."""
        length, labelled = targets.shape[1], (targets != ignored).sum()
        targets = torch.where(labelled > 0, targets, 0)  # the mean of no token would be NaN, and so would its gradient
        if rule.shift:
            hidden, targets = torch.cat([hidden, hidden[:, -1:]], 1), pad(targets, (1, 0), value=ignored)
        arguments = {"labels": targets, "shift_labels": targets} if is_shifted else {"labels": targets}
        outputs = forward(inputs_embeds=hidden, return_dict=True, **arguments, **options, **{STAND_IN: StandIn(hidden)})
        found = {name: x for name, x in outputs.items() if isinstance(x, Tensor) and name != "logits"}
        sums = {name: x.float() * labelled for name, x in found.items() if x.ndim == 0}
        return sums | {name: x[:, :length] * (labelled > 0) for name, x in found.items() if x.ndim}

    count = min(count or (chunk_count(model, tokens.rows * tokens.count) if rule.has_logits else 1), tokens.count)
    chunks = list(zip(hidden.tensor_split(count, 1), targets.tensor_split(count, 1), strict=True))
    results = tiles.in_tiles(chunk, chunks, model.get_output_embeddings().parameters())

    labelled, whole = (labels != ignored).sum().clamp(min=rule.least_count), {}
    for name, first in results[0].items():
        if first.ndim:  # TRL's have none for the last token
            joined = torch.cat([x[name] for x in results], 1)
            whole[name] = tokens.gather(joined, 1)[:, : tokens.length - (0 if rule.has_logits else rule.shift)]
            continue
        items = given.get("num_items_in_batch") if rule.follows_count and "loss" in name else None
        summed = tokens.total(torch.stack([x[name] for x in results]).sum())
        whole[name] = summed / torch.as_tensor(labelled if items is None else items).to(summed.device)
    if router_logits and rule.balances:
        whole["aux_loss"] = _balancing_loss(model, tokens, router_logits, given.get("attention_mask"))
        whole["loss"] = whole["loss"] + _setting(model, scalars, "router_aux_loss_coef") * whole["aux_loss"]
    return whole


def _setting(model: Any, scalars: Mapping[str, Any], name: str) -> Any:
    return scalars.get(name, getattr(model, name, getattr(model.config.get_text_config(), name, None)))


def _balancing_loss(model: Any, tokens: Tokens, router_logits: Sequence[Tensor], mask: Tensor | None) -> Tensor:
    """The Switch Transformer's: each expert's share of the tokens, times its mean probability. Only sums travel."""
    real = tokens.is_real.expand(tokens.rows, -1) if mask is None else tokens.shard(mask, 1) * tokens.is_real
    weights, sums = real.reshape(-1, 1).float(), []
    for logits in router_logits:
        chances = logits.to(weights.device).softmax(-1)
        best = chances.topk(_setting(model, {}, "num_experts_per_tok")).indices
        chosen = torch.zeros_like(chances).scatter(1, best, 1)
        sums.append(torch.stack([(x.float() * weights).sum(0) for x in (chosen, chances, torch.ones_like(chosen))]))
    counts, chances, rows = tokens.total(torch.stack(sums).sum(0))
    return (counts * chances / rows**2).sum() * len(rows)


def find_rule(model: Any, decoder: Any, scalars: dict[str, Any], is_shifted: bool | None, device: torch.device) -> Any:
    """Tries the head on made-up hidden states. Without labels: whether the last tokens' logits need no others."""
    if (head := model.get_output_embeddings()) is None:
        return None
    try:
        with without_traces(model, device, training=True):
            for module in head.modules():
                module.training = False  # the model keeps its mode, by which Liger chooses its loss
            find = functools.partial(within, Call(decoder, True), _find_rule, model, decoder, scalars, is_shifted)
            return fsdp.in_one_call(head, find, model.forward, probe.result_of(decoder, device))
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None  # the real call says why, if it fails too


def _find_rule(
    model: Any, decoder: Any, scalars: dict[str, Any], is_shifted: bool | None, forward: Any, like: Tensor
) -> Any:
    device = like.device
    ids, ignored = probe.row_for(model, device), scalars.get("ignore_index", _IGNORED)
    index, generator = torch.arange(probe.LENGTH, device=device)[None], torch.Generator().manual_seed(0)
    hidden = torch.randn(like.shape, generator=generator).to(like)
    experts = _setting(model, {}, "num_experts") or 8
    has_router = scalars.get("output_router_logits")
    routed = tuple(torch.randn(2, probe.LENGTH, experts, generator=generator).to(device)) if has_router else None
    row = {"input_ids": ids, "attention_mask": (index > 5).long(), "use_cache": False, "return_dict": True, **scalars}

    def whole(hidden: Tensor, routed: Any = None, **changes: Any) -> Any:
        stand_in = StandIn(hidden, routed, decoder.module)
        plain = {"output_router_logits": False} if routed is None and has_router else {}
        outputs = forward(**row | plain | changes | {STAND_IN: stand_in})
        if stand_in.uses != 1:
            raise NotImplementedError("the model does not call its decoder once")
        return outputs

    def agree(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
        a, b = tensors_among(ours), tensors_among(theirs)
        tolerance = 1e-4 if hidden.dtype == torch.float32 and not compat.any_autocast() and not hidden.is_cuda else 0.01
        return {n: x.shape for n, x in a.items()} == {n: x.shape for n, x in b.items()} and all(
            (a[n].double() - x.double()).norm() <= tolerance * x.double().norm() for n, x in b.items()
        )

    if is_shifted is None:
        return agree(whole(hidden[:, -3:], logits_to_keep=3), whole(hidden, logits_to_keep=3))

    def labelled(where: Tensor) -> dict[str, Any]:
        labels = torch.where(where, ids.flip(1), ignored)
        return {"labels": ids, "shift_labels": labels} if is_shifted else {"labels": labels}

    only_first = whole(hidden, **labelled(index == 0))["loss"]
    least_count, shift = int(whole(hidden, **labelled(index < 0))["loss"] == 0), int(not only_first > 0)
    some = labelled((index % 3 != 1) & ((index < 12) | (index > 24)))
    stock, mean = whole(hidden, routed, **some, num_items_in_batch=100), whole(hidden, routed, **some)["loss"]
    has_logits, balances = (stock.get(name) is not None for name in ("logits", "aux_loss"))
    rule = Rule(shift, not torch.allclose(stock["loss"], mean), least_count, has_logits, balances)
    given = row | some | {"num_items_in_batch": 100}
    # However small its factor, a term for the tokens without a label would carry their NaN.
    spoilt = torch.where((index + shift == 18)[..., None], torch.nan, hidden)
    whole(hidden[:, :2], **for_two_tokens(given, scalars))
    trial = probe.Trial(device, probe.LENGTH + 2)
    shards = trial.shard(hidden, 1), routed and [trial.shard(x, 0) for x in routed]
    ours = in_chunks(model, rule, trial, shards[1], given, scalars, 5, forward, shards[0])
    stock = {name: x for name, x in stock.items() if name not in ("logits", "router_logits")}
    return rule if agree(ours, stock) and whole(spoilt, **labelled(index != 18))["loss"].isfinite() else None
