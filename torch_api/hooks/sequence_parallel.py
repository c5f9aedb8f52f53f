"""One object that splits a sequence over ranks, for a whole model or for your own code."""

import contextlib
import dataclasses
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset, DistributedSampler

from torch_api._runtime.communicator import Group
from torch_api._runtime.framework import TORCH
from torch_api._runtime.scalars import plain_scalars
from torch_api.block_mask import estimate_block_mask
from torch_api.hooks import sdpa
from torch_api.hooks.padding import Padding
from torch_api.hooks.shards import Split, own_replica
from torch_api.hooks.wrappers import denoisers, find_model
from xkern import docstrings, validate
from xkern.attention.spec import LAYOUTS, Sparse, Spec
from xkern.extras import require
from xkern.parallel.attention import check_strategy

Model = TypeVar("Model")
Trainer = TypeVar("Trainer")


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
        self._padding = Padding(self._split)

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
        plan: dict[str, Any] | None = None,
    ) -> Model:
        """After this, every rank calls the model as before, with the same whole batch. No output is ever a shard.

        The mean of the ranks' gradients is the stock gradient. A model that cannot be right raises, here or at its
        first call. If a model is enabled again, the latest settings hold.
        """
        found = [find_model(x) for x in denoisers(model) or [model]]
        if found[0][0] == "transformers":
            from torch_api.hooks import transformers

            if plan is not None:
                raise NotImplementedError("plan is for a diffusion model, and this is a language model")
            transformers.enable(model, self._settings(keep_logits, keep_attention, mlp_tile, sparse))
            return model
        from torch_api.hooks.diffusers.plan import enable
        from torch_api.hooks.diffusers.steps import Steps

        options = {"keep_logits": keep_logits, "keep_attention": keep_attention, "mlp_tile": mlp_tile}
        for name in (name for name, x in options.items() if x is not None and x is not False):
            raise NotImplementedError(f"{name} is for a language model, and this is a diffusion model")
        validate.one_of("layout", self._layout, (None, "contiguous"))
        if (steps := None if sparse is None else Steps(sparse)) is not None:
            self._check_sparse(steps.options)
        enable([inner for _, inner in found], self._split, plan, steps)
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
            self._check_sparse(sparse)
        split = dataclasses.replace(self._split, layout=self._layout or "zigzag")
        return Settings(split, keep_logits, keep_attention, mlp_tile, sparse)

    def _check_sparse(self, sparse: Sparse) -> None:
        validate.one_of("strategy, when sparse is given,", self._split.strategy, ("auto", "ulysses"))
        estimate_block_mask(*[torch.empty(1, 256, 1, 64, device="meta")] * 2, **sparse)  # checks the keywords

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
        self._padding.note(mine, mine.shape[axis], x.shape[axis])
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
        if all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k)):
            self._padding.refuse_if_visible(q, k, options)
        return self._split.attention(q, k, v, **options)

    @plain_scalars
    def sdpa(self, *, seq_len: int | None = None) -> contextlib.AbstractContextManager[None]:
        """Inside it, `scaled_dot_product_attention` takes and returns this rank's shard. `seq_len` hides padding."""
        if seq_len is not None:
            validate.integer("seq_len", seq_len, 0)
        return sdpa.redirected(self._padding, seq_len)
