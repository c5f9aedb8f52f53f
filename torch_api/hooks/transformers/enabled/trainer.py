"""Makes `Trainer` see a group of ranks as one replica of the model.

Its loss needs nothing: it counts each group's tokens once for every rank, and then multiplies by the number of ranks.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object, recursively_apply
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from torch_api.hooks.shards import Split
from torch_api.hooks.transformers import enabled
from torch_api.hooks.transformers.enabled import decoder
from torch_api.hooks.transformers.enabled.head import Head
from torch_api.hooks.wrappers import wrap
from xkern import validate


def check(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise validate.wrong_type("trainer", trainer, "a transformers.Trainer")
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    others = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "a parallelism_config": parallelism is not None and parallelism.non_data_parallel_size > 1,
        "model_init, which would replace the enabled model": trainer.model_init is not None,
        "several GPUs in one process": args.n_gpu > 1,
        "a sampler that balances the ranks": "rebalance" in str(getattr(args, "train_sampling_strategy", "")),
        "dispatch_batches": trainer.accelerator.dispatch_batches,
    }
    for what, is_used in others.items():
        if is_used:
            raise NotImplementedError(f"xkern cannot split the sequence in a Trainer with {what}")


def enable(trainer: Any, model: Any, split: Split, layout: str) -> None:
    groups = _groups(trainer.accelerator, split)
    earlier = getattr(decoder.find(model), "xkern_decoder", None)
    enabled.enable(model, split, layout, earlier and earlier.sparse)
    if not hasattr(trainer, "xkern_replicas"):
        trainer.xkern_replicas = _Replicas(trainer, getattr(model, "xkern_head", None))
    replicas = trainer.xkern_replicas
    replicas.size, replicas.firsts = split.size, sorted({group[0] for group in groups})
    replicas.index = replicas.firsts.index(groups[trainer.accelerator.process_index][0])


def _groups(accelerator: Any, split: Split) -> list[list[int]]:
    """The members of each rank's group."""
    world, rank = accelerator.num_processes, accelerator.process_index
    members = sorted(dist.get_process_group_ranks(split.group or dist.group.WORLD)) if split.size > 1 else [rank]
    groups = gather_object([members])
    if len({group[0] for group in groups}) * split.size != world:
        raise ValueError(f"the groups are {groups}; they must divide Trainer's {world} processes evenly")
    return groups


class _Replicas:
    size: int  # of a group
    firsts: list[int]  # the first rank of each group
    index: int  # of this rank's group

    def __init__(self, trainer: Any, head: Head | None) -> None:
        self.trainer, self.accelerator, self.head = trainer, trainer.accelerator, head
        accelerator = self.accelerator
        wrap(accelerator, "prepare_data_loader", self._prepare_data_loader)
        accelerator.gather_for_metrics = self._gather_for_metrics
        trainer.gather_function = functools.partial(
            self._gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
        )
        wrap(trainer, "get_total_train_batch_size", lambda stock, args: stock(args) // self.size)
        wrap(trainer, "floating_point_ops", lambda stock, inputs: stock(inputs) / self.size)
        wrap(trainer, "_track_num_input_tokens", self._track_tokens)
        wrap(trainer, "prediction_step", self._prediction_step)

    def _prepare_data_loader(self, stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator, config = self.accelerator, self.accelerator.dataloader_config
        if not getattr(loader, "_is_accelerate_prepared", False):
            if getattr(loader.worker_init_fn, "func", None) is seed_worker:  # a collator may draw random numbers
                loader.worker_init_fn = functools.partial(loader.worker_init_fn, rank=self.index)
            loader = prepare_data_loader(
                loader,
                accelerator.device,
                num_processes=len(self.firsts),
                process_index=self.index,
                split_batches=config.split_batches,
                put_on_device=accelerator.device_placement,
                rng_types=list(accelerator.rng_types),
                dispatch_batches=False,
                even_batches=config.even_batches,
                use_seedable_sampler=config.use_seedable_sampler,
                data_seed=config.data_seed,
                non_blocking=config.non_blocking,
                use_stateful_dataloader=config.use_stateful_dataloader,
            )
            loader._is_accelerate_prepared = True
        return stock(loader, *args, **kwargs)

    def _gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """One copy from each group, without the samples that filled up the last batch."""
        state, world = self.accelerator.gradient_state, self.accelerator.num_processes
        count = state.remainder if state.end_of_dataloader and state.remainder > 0 else None

        def one_copy(x: torch.Tensor) -> torch.Tensor:
            return x if world == 1 else torch.cat([x.tensor_split(world)[rank] for rank in self.firsts])[:count]

        if not use_gather_object:
            with contextlib.suppress(TypeError):  # it holds something other than tensors
                return recursively_apply(one_copy, self.accelerator.gather(input_data))
        copies = gather_object([input_data])
        return [x for rank in self.firsts for x in copies[rank]][:count]

    def _track_tokens(self, stock: Callable[..., None], inputs: Any) -> None:
        state = self.trainer.state
        before = state.num_input_tokens_seen
        stock(inputs)
        state.num_input_tokens_seen = before + (state.num_input_tokens_seen - before) // self.size

    def _prediction_step(
        self, stock: Callable[..., Any], model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if self.head is None:
            return stock(model, inputs, prediction_loss_only, *args, **kwargs)
        self.head.whole_logits = not prediction_loss_only
        try:
            return stock(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self.head.whole_logits = False
