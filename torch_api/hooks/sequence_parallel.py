"""One object that splits a sequence over ranks, for a whole model or for your own code."""

import contextlib
import dataclasses
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset, DistributedSampler

from torch_api._runtime import compat
from torch_api._runtime.communicator import Group
from torch_api._runtime.framework import TORCH
from torch_api._runtime.scalars import plain_scalars
from torch_api.block_mask import estimate_block_mask
from torch_api.hooks import sdpa
from torch_api.hooks.shards import Split, own_replica
from torch_api.hooks.wrappers import find_model
from xkern import docstrings, validate
from xkern.attention.spec import LAYOUTS, Sparse, Spec
from xkern.extras import require
from xkern.parallel.attention import check_strategy

Model = TypeVar("Model", bound=torch.nn.Module)
Trainer = TypeVar("Trainer")
_REMEMBERED = 4  # lengths that `shard` was given
_NO_LENGTHS = ((0, 0),) * _REMEMBERED  # of a shard, and of its sequence
_latest_lengths: dict[int, tuple[tuple[int, int], ...]] = {}  # of any object, by the size of its group


class SequenceParallel:
    """The ranks that share each sequence, and how."""

    @docstrings.sequence_parallel
    @plain_scalars
    def __init__(
        self,
        group: Group = None,
        *,
        layout: str | None = None,
        strategy: str = "auto",
        ulysses_size: int | None = None,
        wire: str | None = None,
    ) -> None:
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise validate.invalid("group", group, "one axis of the mesh, such as mesh['sequence']")
            group = group.get_group()
        validate.one_of("layout", layout, (None, *LAYOUTS))
        self._layout, self._split = layout, Split(group, layout or "contiguous", strategy, ulysses_size, wire)
        check_strategy(
            Spec(layout=self._split.layout, strategy=strategy, ulysses_size=ulysses_size, wire=wire), self._split.size
        )
        self._lengths = _NO_LENGTHS

    @docstrings.enable
    @plain_scalars
    def enable(
        self,
        model: Model,
        *,
        keep_logits: bool = False,
        keep_attention: bool = False,
        mlp_tile: int | None = None,
        sparse: Sparse | None = None,
    ) -> Model:
        """After this, every rank calls the model as before, with the same whole batch. No output is ever a shard.

        The mean of the ranks' gradients is the stock gradient. A model that cannot be right raises, here or at its
        first call. If a model is enabled again, the latest settings hold.
        """
        library, inner = find_model(model)
        if library == "transformers":
            from torch_api.hooks import transformers

            transformers.enable(model, self._settings(keep_logits, keep_attention, mlp_tile, sparse))
            return model
        from torch_api.hooks.diffusers import plan

        options = {"keep_logits": keep_logits, "keep_attention": keep_attention, "mlp_tile": mlp_tile}
        for name in (name for name, x in (options | {"sparse": sparse}).items() if x is not None and x is not False):
            raise NotImplementedError(f"{name} is for a language model, and this is a diffusion model")
        validate.one_of("layout", self._layout, (None, "contiguous"))
        plan.enable(inner, self._split)
        return model

    @docstrings.enable
    @plain_scalars
    def enable_trainer(
        self,
        trainer: Trainer,
        *,
        keep_logits: bool = False,
        keep_attention: bool = False,
        mlp_tile: int | None = None,
        sparse: Sparse | None = None,
    ) -> Trainer:
        """Enables a `transformers.Trainer`'s model and reference model, and gives a group's ranks the same samples.

        Every rank of the world calls this. The trainer then acts as if each group were one process, and gets whole
        logits wherever it may read them. An option that is left out keeps the value that `enable` gave it.
        """
        require("accelerate", "transformers")
        from torch_api.hooks.transformers import trainer as hook

        hook.enable(trainer, self._settings(keep_logits, keep_attention, mlp_tile, sparse))
        return trainer

    def _settings(self, keep_logits: bool, keep_attention: bool, mlp_tile: int | None, sparse: Sparse | None) -> Any:
        from torch_api.hooks.transformers.call import Settings

        validate.flag("keep_logits", keep_logits)
        validate.flag("keep_attention", keep_attention)
        if mlp_tile is not None:
            validate.integer("mlp_tile", mlp_tile, 1)
        if sparse is not None:
            validate.one_of("strategy, when sparse is given,", self._split.strategy, ("auto", "ulysses"))
            estimate_block_mask(*[torch.empty(1, 256, 1, 64, device="meta")] * 2, **sparse)  # checks the keywords
        split = dataclasses.replace(self._split, layout=self._layout or "zigzag")
        return Settings(split, keep_logits, keep_attention, mlp_tile, sparse)

    def sampler(self, dataset: Dataset[Any], **options: Any) -> DistributedSampler[Any]:
        """A `DistributedSampler` with these keywords, which gives the ranks of a group the same samples.

        Every rank of the world calls this. Each group counts as one replica.
        """
        for name in options.keys() & {"num_replicas", "rank"}:
            raise TypeError(f"{name} is given, but the groups decide it")
        groups = self._split.replicas()
        return DistributedSampler(dataset, len(groups), own_replica(groups), **options)

    @plain_scalars
    def shard(self, x: Tensor, axis: int = 1, pad_value: float = 0) -> Tensor:
        """This rank's part of `x`, which every rank holds. `pad_value` fills `axis` to a length that splits evenly."""
        mine = self._split.shard(x, axis, pad_value)
        if (lengths := (mine.shape[axis], x.shape[axis])) != self._lengths[0]:
            self._lengths = _latest_lengths[self._split.size] = (lengths, *self._lengths[:-1])
        return mine

    @plain_scalars
    def gather(self, x: Tensor, axis: int = 1, seq_len: int | None = None) -> Tensor:
        """Undoes `shard` on `axis`, and crops to `seq_len`. A shard's gradient is the sum of the ranks' gradients."""
        validate.array(TORCH, "x", x)
        if not -x.ndim <= axis < x.ndim:
            raise validate.invalid("axis", axis, f"an axis of x, which has {x.ndim}")
        return self._split.gather(x, axis, seq_len)

    @overload
    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **_: Any) -> Tensor: ...
    @overload
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **_: Any
    ) -> tuple[Tensor, Tensor]: ...
    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
        """`parallel_attention` over this object's group and layout."""
        if isinstance(k, Tensor) and k.ndim == 4 and not options.get("causal"):
            self._refuse_visible_padding(k.shape[1] - options.get("joint_len", 0), options)
        return self._split.attention(q, k, v, **options)

    def sdpa(self, *, seq_len: int | None = None) -> contextlib.AbstractContextManager[None]:
        """Inside it, `scaled_dot_product_attention` takes and returns this rank's shard. `seq_len` hides padding."""

        def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            crosses = seq_len is not None and k.shape[1] != q.shape[1] == self._split.shard_length(seq_len)
            return self.attention(q, k, v, seq_len=None if crosses else seq_len, **options)

        return sdpa.redirected(attention)

    def _refuse_visible_padding(self, keys: int, options: dict[str, Any]) -> None:
        """Sequences of several lengths may have shards of one. Any may be padded, and all are after the longest."""
        if options.get("seq_len") is not None:
            return
        # An object that has never sharded gets its shards from another.
        known = _latest_lengths.get(self._split.size, ()) if self._lengths == _NO_LENGTHS else self._lengths
        lengths, ids = [whole for shard, whole in known if shard == keys], options.get("segment_ids")
        if not lengths or (length := min(lengths) if ids is None else max(lengths)) == keys * self._split.size:
            return
        if ids is None or self._shows_keys_from(length, ids, keys):
            raise ValueError(
                f"shard padded a sequence of {length} tokens, and attention would see the padding; "
                f"pass seq_len={length} to attention or sdpa, or hide it with a mask or negative segment_ids"
            )

    def _shows_keys_from(self, length: int, ids: Any, keys: int) -> bool:
        """Ids that `shard` padded with 0 join the first document. A mask made from such tokens shows them too."""
        ids = ids[-1] if isinstance(ids, tuple | list) and ids else ids
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.shape[1] < keys:
            return False  # attention says what is wrong with them
        shows = (self._split.gather(ids[:, :keys])[:, length:] >= 0).any()
        if not torch.compiler.is_compiling():
            return bool(shows)
        compat.assert_on_device(~shows, "attention would see the padding of shard; pass seq_len")
        return False
