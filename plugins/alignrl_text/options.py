"""The options of the text task."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from alignrl import Added, Location, Probability
from alignrl_text.chat.fitting import LongPrompts
from alignrl_text.model.options import ModelOptions

IsoDate = Annotated[str, BeforeValidator(lambda given: date.fromisoformat(str(given)).isoformat())]


class TextOptions(ModelOptions):
    data: Location
    """The rows to train on: a file, a hub dataset id, or from Python a sequence of strings or dicts."""
    eval_data: Location = None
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
