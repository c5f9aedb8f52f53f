"""Trains through `Trainer` and `SFTTrainer`, under torchrun, and saves what came of it.

torchrun -m tests.hooks.trainer_runs FOLDER GROUP_SIZE RUN...    A group size of 0 leaves xkern out.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import xkern.torch as xk
from examples.common import MODEL, PROSE, start_torch_rank
from tests import tiny_models
from tests.machine import GPU
from tests.sweep_models import WholeFloats

_KEPT = ("loss", "grad_norm", "eval_loss", "eval_accuracy", "eval_samples", "num_input_tokens_seen", "epoch")
_KEPT += ("mean_token_accuracy", "num_tokens", "eval_mean_token_accuracy")
_SMOLLM = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def _samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = (torch.randint(4, 90, (9 + 5 * n % 14,), generator=generator).tolist() for n in range(count))
    return [{"input_ids": row} for row in rows]


def _collate(samples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x["input_ids"]) for x in samples], batch_first=True)
    ids = torch.nn.functional.pad(ids, (0, 23 - ids.shape[1]))
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.where(ids > 0, ids, -100)}


def _accuracy(result):
    hits = (result.predictions.argmax(-1)[:, :-1] == result.label_ids[:, 1:]).sum()
    return {"accuracy": hits / (result.label_ids[:, 1:] >= 0).sum(), "samples": len(result.predictions)}


class OwnLoss(transformers.Trainer):
    """One term for each of the usual ways to count tokens and processes."""

    def compute_loss(self, model, inputs, num_items_in_batch=None):
        accelerator, labels = self.accelerator, inputs.pop("labels")[:, 1:]
        total = torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels, reduction="sum")
        count = (labels >= 0).sum()
        shares = (
            1 / num_items_in_batch,
            self.args.world_size / num_items_in_batch,
            accelerator.num_processes / accelerator.reduce(count),
            1 / accelerator.gather(count).sum(),
            1 / accelerator.gather(count[None])[accelerator.process_index],
        )
        dist.all_reduce(everyones := count.clone())
        shares += dist.get_world_size() / num_items_in_batch, 1 / everyones
        return total * sum(shares) / len(shares)


class ZLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        return outputs.loss + 0.1 * outputs.logits[:, 5].logsumexp(-1).square().mean()


def _tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, unk_token="3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


class Run:
    def __init__(self, folder, group_size):
        self.folder, self.sp = folder, group_size and xk.SequenceParallel(dist.new_subgroups(group_size)[0])

    def settings(self, name, batch=2, **changes):
        sizes = {f"per_device_{kind}_batch_size": batch for kind in ("train", "eval")}
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": not GPU, "logging_steps": 1, "bf16": False}
        steps = {"max_steps": 6, "gradient_accumulation_steps": 2, "learning_rate": 0.1, "optim": "sgd"}
        return {"output_dir": self.folder / name, "save_strategy": "no"} | sizes | quiet | steps | changes

    def train(self, trainer, **options):
        if self.sp:
            self.sp.enable_trainer(self.sp.enable_trainer(trainer))
        trainer.train(**options)
        if trainer.eval_dataset is not None:
            trainer.evaluate()
        logs = [{name: x[name] for name in _KEPT if name in x} for x in trainer.state.log_history]
        return {"logs": logs, "flos": trainer.state.total_flos}

    def plain(self, **options):
        settings = self.settings("plain", save_strategy="steps", save_steps=3, include_num_input_tokens_seen="all")
        data = {"train_dataset": _samples(16, 0), "eval_dataset": _samples(7, 1), "data_collator": _collate}
        arguments = transformers.TrainingArguments(**settings, remove_unused_columns=False)
        model = tiny_models.build("llama", "sdpa")
        return self.train(transformers.Trainer(model, arguments, compute_metrics=_accuracy, **data), **options)

    def resumed(self):
        return self.plain(resume_from_checkpoint=str(self.folder / "plain" / "checkpoint-3"))

    def _short(self, trainer, model, **changes):
        arguments = transformers.TrainingArguments(**self.settings("short", **changes), remove_unused_columns=False)
        return self.train(trainer(model, arguments, _collate, _samples(16, 0)))

    def experts(self, **changes):
        model = tiny_models.build("mixtral", "sdpa", output_router_logits=True, router_aux_loss_coef=0.5)
        return self._short(transformers.Trainer, model, **changes)

    def local_counts(self):
        return self.experts(average_tokens_across_devices=False)

    def own_loss(self):
        return self._short(OwnLoss, tiny_models.build("llama", "sdpa"))

    def z_loss(self):
        return self._short(ZLoss, tiny_models.build("llama", "sdpa"))

    def objects(self):
        arguments = transformers.TrainingArguments(
            **self.settings("objects"), remove_unused_columns=False, eval_use_gather_object=bool(self.sp)
        )
        models = [tiny_models.build("llama", "sdpa") for _ in range(2)]
        trainer, fresh = (transformers.Trainer(x, arguments, _collate, _samples(16, 0)) for x in models)
        first = (self.sp.enable_trainer(trainer) if self.sp else trainer).evaluate(_samples(3, 1))
        found = self.train(trainer if self.sp else fresh)  # a stock one that has evaluated trains without DDP
        return found | {"logs": [{"first": first["eval_loss"]}, *found["logs"]]}

    def streamed(self):
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(_samples(48, 0))

        arguments = transformers.TrainingArguments(**self.settings("streamed"), remove_unused_columns=False)
        return self.train(transformers.Trainer(tiny_models.build("llama", "sdpa"), arguments, _collate, Stream()))

    def _trl(self, trainer, *models):
        """Also gives the ops that made floats for all tokens of a row, in one more step."""
        found, batch = self.train(trainer), next(iter(trainer.get_train_dataloader()))
        with WholeFloats(*batch["input_ids"].shape) as whole:
            trainer.current_gradient_accumulation_steps = 1
            trainer.training_step(trainer.model_wrapped, batch)
        return found | {"whole": whole.ops, "enabled": all("xkern" in x.config._attn_implementation for x in models)}

    def sft(self):
        import datasets
        import peft
        import trl

        data = {f"{x}_dataset": datasets.Dataset.from_list(_samples(n, 0)) for x, n in [("train", 16), ("eval", 4)]}
        arguments = trl.SFTConfig(**self.settings("sft", padding_free=True, max_length=None))
        model, lora = tiny_models.build("llama", "sdpa"), peft.LoraConfig(task_type="CAUSAL_LM")
        return self._trl(
            trl.SFTTrainer(model, arguments, processing_class=_tokenizer(), peft_config=lora, **data), model
        )

    def dpo(self):
        import datasets
        import trl

        texts = [" " + " ".join(map(str, x["input_ids"])) for x in _samples(48, 0)]
        pairs = datasets.Dataset.from_dict({"prompt": texts[::3], "chosen": texts[1::3], "rejected": texts[2::3]})
        models, arguments = (
            [tiny_models.build("llama", "sdpa") for _ in range(2)],
            trl.DPOConfig(**self.settings("dpo")),
        )
        return self._trl(
            trl.DPOTrainer(*models, arguments, train_dataset=pairs, processing_class=_tokenizer()), *models
        )

    def smollm(self):
        """On a GPU, a random model of that shape runs in bf16, so that nothing has to be downloaded."""
        if GPU:
            torch.manual_seed(0)
            config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=30, **_SMOLLM)
            model, ids = transformers.LlamaForCausalLM(config), list(PROSE.encode())
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            ids = transformers.AutoTokenizer.from_pretrained(MODEL)(PROSE).input_ids
        rows = torch.tensor(ids[: 20 * 97]).view(20, 97)
        changes = {"max_steps": 20, "gradient_accumulation_steps": 1, "learning_rate": 5e-5, "optim": "adamw_torch"}
        settings, samples = (
            self.settings("smollm", 1, bf16=GPU, **changes),
            [{"input_ids": x, "labels": x} for x in rows],
        )
        if GPU:
            trainer = transformers.Trainer(model, transformers.TrainingArguments(**settings), None, samples)
        else:
            import datasets
            import trl

            data = datasets.Dataset.from_dict({"input_ids": rows.tolist()})
            trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=data)
        found = self.train(trainer)
        tokens = model.eval().generate(
            rows[:1, :40].to(model.device), max_new_tokens=20, do_sample=False, use_cache=True
        )
        return found | {"tokens": tokens[0, 40:].tolist()}


if __name__ == "__main__":
    folder, group_size, *names = Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
    start_torch_rank()
    run = Run(folder, group_size)
    results = {name: getattr(run, name)() for name in names}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
