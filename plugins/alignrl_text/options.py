"""The options of the text task."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from alignrl import Added, EvaluationOnly, Location, Probability, Rows
from alignrl_text.chat.fitting import LongPrompts
from alignrl_text.model.options import ModelOptions
from alignrl_text.model.softmax import Softmax

IsoDate = Annotated[str, BeforeValidator(lambda given: date.fromisoformat(str(given)).isoformat())]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
]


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
    system: str | None = None
    """A system prompt for every row that has none of its own. It needs a chat template."""
    max_new_tokens: PositiveInt = 64
    """The most tokens in a completion."""
    stop: StopStrings = []
    """A completion also ends once it holds one of these strings. Its text keeps the string, and nothing after it."""
    temperature: PositiveFloat = 1.0
    """Divides the logits of the policy that samples. The losses of `sft` and `dpo` do not use it."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. RL then trains that truncated policy, which is slower to score."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the fewest likeliest tokens that have this much probability, after `top_k`. RL then trains that
    truncated policy, which is slower to score."""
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
    eval_group_size: PositiveInt = 1
    """How many of an evaluation's completions share each prompt. With more than one, a 0/1 reward also gives pass@k."""
    eval_pass_reward: float | None = None
    """The least reward that counts as right in pass@k. When unset, pass@k is given for each reward that is 0 or 1."""
    eval_greedy: bool = False
    """Evaluate with the likeliest token at each step. When false, tokens are sampled as in training."""

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.eval_greedy and self.eval_group_size > 1:
            raise ValueError("eval_greedy gives one completion for each prompt, so eval_group_size must be 1.")
        return self

    @property
    def softmax(self) -> Softmax:
        return Softmax(self.temperature, self.top_k, self.top_p)
