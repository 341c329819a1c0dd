"""The network that a reward model trains: `task.model` under a head with one output."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from alignrl import Setup, digest
from alignrl_text.model.budget import default_token_budget
from alignrl_text.model.classifier import FORMAT_KEY, KWARGS_KEY, Classifier, TextFormat
from alignrl_text.model.fast.linear import narrow_frozen_weights
from alignrl_text.model.loading import load_model, save_model
from alignrl_text.model.lora import add_lora, exportable, is_adapted, recompute_blocks, unwrapped
from alignrl_text.model.policy import check_trainable
from alignrl_text.model.precision import exact_matmuls
from alignrl_text.model.sharding import shard
from alignrl_text.model.starting_model import StartingModel
from alignrl_text.task import TextTask

ONE_OUTPUT: dict[str, Any] = {"id2label": {0: "reward"}, "label2id": {"reward": 0}, "problem_type": "regression"}


class ScoringModel:
    def __init__(self, task: TextTask, run: Setup, text_format: TextFormat) -> None:
        self.task, self.run, self.text_format = task, run, text_format
        model = self._load()
        check_trainable(model)
        self.start = StartingModel(model, task.model, self._load, _trunk_digest)
        self.start_digest, self._base_weights = self.start.digest, [] if run.sharded else list(model.parameters())
        model = unwrapped(model)
        self.classifier = Classifier(model, task.renderer.tokenizer, run.device, run.dtype, chat=task.uses_chat)
        self.classifier.template = task.renderer.template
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

    def _load(self, **more: Any) -> Any:
        """A head with one output is kept, so that a reward model can be trained further. Any other is replaced."""
        model = load_model(
            self.task.model,
            AutoModelForSequenceClassification,
            "task.model",
            new_head=True,
            ignore_mismatched_sizes=True,
            **self.task.loading,
            **ONE_OUTPUT | more,
        )
        scores = "ForSequenceClassification" in type(unwrapped(model)).__name__ and model.config.num_labels == 1
        if not scores and not isinstance(self.task.model, str):
            model = _with_new_head(model)
        setattr(model.config, FORMAT_KEY, self.text_format)
        setattr(model.config, KWARGS_KEY, self.task.chat_template_kwargs)
        return model

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        """Score as plain torch would score the export."""
        with exact_matmuls(), self.start.unrounded(self._base_weights):
            before, self.classifier.dtype = self.classifier.dtype, torch.float32
            try:
                yield
            finally:
                self.classifier.dtype = before

    def export(self, folder: Path) -> None:
        model, weights = exportable(self.classifier.model, self.start.copy, self.task, self.run, trunk=True)
        if self.run.processes.is_main:
            save_model(model, self.classifier.tokenizer, folder, weights)

    def adopt(self, folder: Path) -> None:
        trust = self.task.trust_remote_code
        self.classifier = Classifier.load(str(folder), None, "task.model", self.run, trust_remote_code=trust)
        self._base_weights = []


def _is_trunk(name: str) -> bool:
    """A pooler counts as head: many checkpoints lack it, so it may be as new as the output layer."""
    return "pooler" not in name


def _trunk_digest(model: Any) -> str:
    return digest(weight for name, weight in unwrapped(model).base_model.named_parameters() if _is_trunk(name))


def _with_new_head(given: Any) -> Any:
    """For a model object, which `load_model` only copies. Its layers move over as they are, frozen or adapted."""
    trunk = unwrapped(given).base_model
    given.config.update(ONE_OUTPUT)
    model = AutoModelForSequenceClassification.from_config(given.config).float()
    model.base_model.load_state_dict(trunk.state_dict(), strict=False)
    for name in dict(trunk.named_children()).keys() & dict(model.base_model.named_children()):
        model.base_model.set_submodule(name, trunk.get_submodule(name))
    if not is_adapted(given):
        return model
    given.base_model.model = model  # peft's wrapper stays, to merge the adapter in the end
    return given
