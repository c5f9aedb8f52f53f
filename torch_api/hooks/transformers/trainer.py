"""Makes `Trainer` see a group of ranks as one replica of the model."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object, recursively_apply
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from torch_api._runtime import compat
from torch_api.hooks import transformers as hook
from torch_api.hooks.shards import own_replica
from torch_api.hooks.transformers import parts, user_code
from torch_api.hooks.transformers.call import Settings
from torch_api.hooks.wrappers import find_model, wrap
from xkern import validate

# These count tokens over the processes, or multiply a loss by their number, balancing loss and all.
_COUNT_PROCESSES = (
    *("training_step", "prediction_step", "_get_num_items_in_batch"),
    *("get_total_train_batch_size", "_track_num_input_tokens"),
)
_STEPS = ("compute_loss", "training_step", "prediction_step")
_MODELS = ("model", "ref_model", "teacher_model")


def _check(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise validate.wrong_type("trainer", trainer, "a transformers.Trainer")
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    others = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "a parallelism_config": parallelism is not None and parallelism.non_data_parallel_size > 1,
        "model_init, which would replace the enabled model": trainer.model_init is not None,
        "several GPUs in one process": args.n_gpu > 1,
        "a sampler that balances the ranks": "rebalance" in str(getattr(args, "train_sampling_strategy", "")),
        "completions that it deals out to the ranks, as in GRPO": hasattr(trainer, "num_generations"),
        "dispatch_batches": trainer.accelerator.dispatch_batches,
    }
    for what, is_used in others.items():
        if is_used:
            raise NotImplementedError(f"xkern cannot split the sequence in a Trainer with {what}")


def enable(trainer: Any, settings: Settings) -> None:
    _check(trainer)
    groups = settings.split.replicas()
    for model in _models(trainer):
        earlier = getattr(parts.find_decoder(find_model(model)[1]), "xkern_decoder", None)
        pairs: Any = zip(settings, earlier.settings if earlier else settings, strict=True)
        hook.enable(model, Settings(*(now or before for now, before in pairs)))
    if not hasattr(trainer, "xkern_replicas"):
        trainer.xkern_replicas = _Replicas(trainer)
    replicas = trainer.xkern_replicas
    replicas.size, replicas.firsts = settings.split.size, [group[0] for group in groups]
    replicas.index = own_replica(groups)
    across = [list(ranks) for ranks in zip(*groups, strict=True)]
    replicas.across = dist.new_subgroups_by_enumeration(across)[0] if replicas.size > 1 else None


class _Except:
    """Reads as `stock` does, but for some attributes."""

    def __init__(self, stock: Any, **changes: Any) -> None:
        vars(self).update(changes, stock=stock)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)


class _Replicas:
    size: int  # of a group
    firsts: list[int]  # the first rank of each group
    index: int  # of this rank's group
    across: Any  # this rank, and the one in its place in each other group

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.accelerator = trainer, trainer.accelerator
        accelerator = self.accelerator
        self.world, self.gather_all, self.reduce_all = accelerator.num_processes, accelerator.gather, accelerator.reduce
        wrap(accelerator, "prepare_data_loader", self._prepare_data_loader)
        wrap(accelerator, "prepare_model", _prepare_model)
        accelerator.gather_for_metrics = self._gather_for_metrics
        trainer.gather_function = functools.partial(
            self._gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
        )
        wrap(trainer, "floating_point_ops", lambda stock, inputs: stock(inputs) / self.size)
        wrap(trainer, "prediction_step", self._prediction_step)
        wrap(trainer, "training_step", functools.partial(self._with_logits_if, False))
        for name in _COUNT_PROCESSES:
            wrap(trainer, name, self._with_groups_as_processes)

    def _with_groups_as_processes(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The trainer's own code, and that of a subclass, then counts as it would without xkern."""
        groups, arguments = {"num_processes": len(self.firsts), "process_index": self.index}, self.trainer.args
        state = _Except(self.accelerator.state, **groups)
        with (
            mock.patch.multiple(self.accelerator, state=state, gather=self._gather, reduce=self._reduce),
            mock.patch.object(arguments, "distributed_state", _Except(arguments.distributed_state, **groups)),
            compat.default_group_for(user_code.is_users_name, self.across) if self.across else contextlib.nullcontext(),
        ):
            return stock(*args, **kwargs)

    def _gather(self, tensor: Any, count: int | None = None) -> Any:
        """One copy from each group."""

        def one_copy(x: torch.Tensor) -> torch.Tensor:
            return torch.cat([x.tensor_split(self.world)[rank] for rank in self.firsts])[:count]

        return self.gather_all(tensor) if self.world == 1 else recursively_apply(one_copy, self.gather_all(tensor))

    def _reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def once(x: torch.Tensor) -> torch.Tensor:
            return x / self.size if x.is_floating_point() else x // self.size

        reduced = self.reduce_all(tensor, reduction, scale)
        return recursively_apply(once, reduced) if reduction == "sum" else reduced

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
        """Without the samples that filled up the last batch."""
        state = self.accelerator.gradient_state
        count = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
        is_loss = isinstance(input_data, torch.Tensor) and input_data.ndim == 1 and input_data.is_floating_point()
        if is_loss or not use_gather_object:  # of lists of losses, `Trainer` would keep only as many as the last has
            with contextlib.suppress(TypeError):  # it holds something other than tensors
                return self._gather(input_data, count)
        if len(self.firsts) == 1:  # one process gets its object back, and not a list of the items
            return input_data if count is None else input_data[:count]
        copies = gather_object([input_data])
        return [x for rank in self.firsts for x in copies[rank]][:count]

    def _prediction_step(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_loss_only = args[2] if len(args) > 2 else kwargs["prediction_loss_only"]
        return self._with_logits_if(not is_loss_only, stock, *args, **kwargs)

    def _with_logits_if(self, are_wanted: bool, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only `Trainer`'s own steps are known not to read them. TRL's fused head makes none in any case."""
        trainer = self.trainer
        steps = [inspect.unwrap(getattr(trainer, name)) for name in _STEPS]
        are_wanted |= any(getattr(x, "__module__", None) != Trainer.__module__ for x in steps)
        heads = [getattr(find_model(x)[1], "xkern_head", None) for x in _models(trainer)]
        with contextlib.ExitStack() as stack:
            for head in filter(None, heads):
                stack.enter_context(mock.patch.object(head, "needs_logits", are_wanted))
            return stock(*args, **kwargs)


def _prepare_model(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """After an `evaluate`, accelerate would take the model for prepared, and `train` would run without DDP."""
    model = stock(*args, **kwargs)
    model._is_accelerate_prepared = not kwargs.get("evaluation_mode")
    return model


def _models(trainer: Any) -> list[Any]:
    return [model for name in _MODELS if (model := getattr(trainer, name, None)) is not None]
