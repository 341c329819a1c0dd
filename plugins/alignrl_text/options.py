"""The options of the text task."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from alignrl import Added, EvaluationOnly, Location, Options, Probability, Rows
from alignrl_text.prompts import LongPrompts

IsoDate = Annotated[str, BeforeValidator(lambda given: date.fromisoformat(str(given)).isoformat())]


class ModelOptions(Options):
    model: Location
    """A causal language model: a hub id or a folder."""
    tokenizer: Location = None
    """The model's tokenizer, if it is kept elsewhere."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, for sampling and scoring alike."""
    lora: PositiveInt | None = None
    """Train a LoRA adapter of this rank in place of the model's own weights."""
    lora_alpha: PositiveFloat | None = None
    """The adapter is scaled by this over its rank. When unset, twice the rank."""
    lora_targets: list[str] | str = "all-linear"
    """The layers to adapt, as peft's `target_modules`."""
    lora_new_tokens: Annotated[bool, Added(before=False)] = True
    """With LoRA in `sft` and `dpo`, also train the embeddings of the data's tokens that the model never learned."""
    keep_frozen: Annotated[bool, Added(before=False)] = True
    """Train only the weights of a model object that require gradients. If false, merge any adapter and train all."""
    untie_adapted: Annotated[bool, Added(before=False)] = True
    """Untie tied embeddings before merging an adapter that covers them. If false, the adapter changes both uses."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one pass. It changes memory and speed, not results. When unset, sized from the model."""
    check_memory: bool = True
    """Refuse a model whose estimated memory is more than is free, before loading it."""

    @property
    def trains_adapter(self) -> bool:
        return bool(self.lora) or (self.keep_frozen and hasattr(self.model, "peft_config"))

    @property
    def loading(self) -> dict[str, Any]:
        """The keywords of `load_model` for a model that is to be trained."""
        keep_frozen = self.keep_frozen and not self.lora
        return {"trust_remote_code": self.trust_remote_code, "keep_frozen": keep_frozen, "untie": self.untie_adapted}


class TextOptions(ModelOptions):
    data: Annotated[Location, Rows()]
    """The rows to train on: a file, a hub dataset id, or from Python a sequence of strings or dicts."""
    eval_data: Annotated[Location, Rows(), EvaluationOnly()] = None
    """The rows to evaluate on. When unset, some of `data` is held out."""
    columns: dict[str, str] = {}
    """Which column plays which part, as in `{prompt = "question"}`."""
    data_version: Annotated[Literal[1, 2], Added(before=1)] = 2
    """How rows are read. Version 1, which older runs keep, ignores `history`, `context`, `tools`, `label` and more."""
    chat: Literal["auto"] | bool = "auto"
    """Whether a plain prompt becomes a user's turn. With `auto` it does if the model has a chat template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, as in `{enable_thinking = false}`. A row's column of this name wins."""
    template_date: IsoDate | None = None
    """The date that a chat template prints, as in `2026-01-31`. When unset, the day on which the run begins."""
    keep_markers: Annotated[bool, Added(before=False)] = True
    """Whether rewards get a completion's special tokens, and the prefill or open tag that its prompt ends in."""
    max_new_tokens: PositiveInt = 64
    """The most tokens in a completion."""
    max_prompt_tokens: PositiveInt | None = None
    """The most tokens in a prompt. When unset, whatever leaves room for the completion in the model's context."""
    long_prompts: LongPrompts = "error"
    """What to do with a longer prompt. Truncating cuts the start of its words and keeps a chat's role markers."""
    gamma: Probability = 1.0
    """The discount per token."""
    eval_share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of prompts to hold out. A hash of each prompt decides, so the seed does not."""
    split_by: Annotated[Literal["conversation", "prompt"], Added(before="prompt")] = "conversation"
    """What is held out: a `conversation` with the rows of all its turns, or each `prompt` as it is after any cut."""
    eval_samples: PositiveInt = 128
    """Completions in an evaluation."""
