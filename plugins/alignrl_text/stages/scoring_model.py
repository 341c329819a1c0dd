"""The network that a reward model trains: `task.model` under a head with one output."""

import copy
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification

from alignrl import Setup, digest
from alignrl_text.adapters import add_lora, merge_lora, recompute_blocks, trained_weights, whole_weights
from alignrl_text.classifier import FORMAT_KEY, Classifier, TextFormat
from alignrl_text.linear import narrow_frozen_weights
from alignrl_text.memory import default_token_budget
from alignrl_text.models import check_unchanged
from alignrl_text.pretrained import load_model, save_model
from alignrl_text.sharding import shard
from alignrl_text.task import TextTask

ONE_OUTPUT = {"id2label": {0: "reward"}, "label2id": {"reward": 0}, "problem_type": "regression"}


class ScoringModel:
    def __init__(self, task: TextTask, run: Setup, text_format: TextFormat) -> None:
        self.task, self.run, self.text_format = task, run, text_format
        model = self._load()
        self.start_digest = _trunk_digest(model)
        self.classifier = Classifier(model, task.codec.tokenizer, run.device, run.dtype, chat=task.uses_chat)
        if task.lora:
            add_lora(model.base_model, task)
            for name, weight in model.base_model.named_parameters():
                weight.requires_grad_(weight.requires_grad or not _is_trunk(name))
        if task.gradient_checkpointing:
            recompute_blocks(model)
        if run.sharded:
            shard(self.classifier, run.processes.count)
        else:
            narrow_frozen_weights(model, run.dtype)
        self.budget = task.micro_batch_tokens or default_token_budget(model.config, task, run.device)

    def _load(self) -> Any:
        """A head with one output is kept, so that a reward model can be trained further. Any other is replaced."""
        model = load_model(
            self.task.model,
            AutoModelForSequenceClassification,
            "task.model",
            trust_remote_code=self.task.trust_remote_code,
            new_head=True,
            ignore_mismatched_sizes=True,
            **ONE_OUTPUT,
        )
        scores = "ForSequenceClassification" in type(model).__name__ and model.config.num_labels == 1
        if not scores and not isinstance(self.task.model, str):
            model = _with_new_head(model)
        setattr(model.config, FORMAT_KEY, self.text_format)
        return model

    def export(self, folder: Path) -> None:
        model = self.classifier.model
        weights = whole_weights(model) if self.run.sharded and not self.task.lora else None
        if self.task.lora:
            trained, adapter = trained_weights(model), trained_weights(model.base_model)
            model = self._load()
            check_unchanged(_trunk_digest(model), self.start_digest)
            model.load_state_dict(trained, strict=False)
            merge_lora(model.base_model, adapter, self.task)
        if self.run.processes.is_main:
            save_model(model, self.classifier.tokenizer, folder, weights)

    def adopt(self, folder: Path) -> None:
        trust = self.task.trust_remote_code
        self.classifier = Classifier.load(str(folder), None, "task.model", self.run, trust_remote_code=trust).frozen()


def _is_trunk(name: str) -> bool:
    """A pooler counts as head: many checkpoints lack it, so it may be as new as the output layer."""
    return "pooler" not in name


def _trunk_digest(model: Any) -> str:
    return digest(weight for name, weight in model.base_model.named_parameters() if _is_trunk(name))


def _with_new_head(given: Any) -> Any:
    """For a model object, which `load_model` only copies."""
    config = copy.deepcopy(given.config)
    config.update(ONE_OUTPUT)
    model = AutoModelForSequenceClassification.from_config(config).float()
    model.base_model.load_state_dict(given.base_model.state_dict(), strict=False)
    return model
