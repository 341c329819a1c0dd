"""Rewards from a Python function, a reward model and a classifier."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from torch import Tensor

from alignrl import Added, Component, Location, Reward, Setup, UserError, digest, load_object
from alignrl_text.chat import shortened, token_counts
from alignrl_text.data import Prompt, Row, mapped


class PythonReward(Reward):
    """Any Python function of `(prompts, completions, **columns)`. It need not be differentiable."""

    name = "python"

    function: Location
    """The function, as `file.py:name` or `package.module:name`."""

    def verify(self, chosen: Mapping[str, Component]) -> None:
        self.call = load_object(self.function) if isinstance(self.function, str) else self.function
        if not callable(self.call):
            raise UserError(f"reward.function must be a function, not {self.call!r:.80}.")

    @property
    def title(self) -> str:
        function = getattr(self.function, "func", self.function)
        return (
            function.rpartition(":")[2]
            if isinstance(function, str)
            else getattr(function, "__name__", type(function).__name__)
        )

    def score(self, prompts: list[Any], completions: list[Any], /, **columns: list[Any]) -> Sequence[float | None]:
        """Arguments go by name, and a function gets only those it takes."""
        offered = {**columns, "prompts": prompts, "completions": completions}
        parameters = _parameters_of(self.call)
        named = [name for name, one in parameters.items() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        spellings = {re.sub(r"\W+", "_", name): name for name in offered}  # a parameter cannot hold a space
        offered |= {name: offered[spellings[name]] for name in named if name in spellings and name not in offered}
        leading = []
        if len(named) >= 2 and not {*named[:2]} & offered.keys() and _order_is_clear([*parameters.values()]):
            leading, named = [offered.pop("prompts"), offered.pop("completions")], named[2:]
        for name in named:
            if name not in offered and parameters[name].default is inspect.Parameter.empty:
                raise UserError(
                    f"The reward '{self.title}' takes '{name}', which is not one of: {', '.join(spellings)}."
                )
        leading += [offered.pop(n) for n in named if n in offered and parameters[n].kind.name == "POSITIONAL_ONLY"]
        if all(one.kind != one.VAR_KEYWORD for one in parameters.values()):
            offered = {name: column for name, column in offered.items() if name in named}
        scores: Sequence[float | None] = self.call(*leading, **offered)
        return scores


def _parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # An annotation may name what is imported only for a type checker.
        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    return inspect.signature(function).parameters


def _order_is_clear(parameters: list[inspect.Parameter]) -> bool:
    """Whether the first two can only mean the prompts and the completions, as `p, c` and `a, b, /` do."""
    first, second = parameters[:2]
    is_abbreviated = "prompts".startswith(first.name.lstrip("_")) and "completions".startswith(second.name.lstrip("_"))
    is_asked_again = any(one.name in ("prompts", "completions") for one in parameters)
    return not is_asked_again and (second.kind == second.POSITIONAL_ONLY or is_abbreviated)


class ModelReward(Reward):
    """A reward from a sequence-classification model, which reads the text through its own tokenizer."""

    adjustable = {"truncate"}

    model: Location
    """A hub id or a folder."""
    tokenizer: Location = None
    """The model's tokenizer, if it is kept elsewhere."""
    truncate: bool = False
    """Cut the start of a prompt when prompt and completion overflow the model's context. Else that is an error."""
    append_eos: Annotated[Literal["auto"] | bool, Added(before=False)] = "auto"
    """End each text with the end-of-text token. With `auto`, where the model's files show that it was trained so."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""

    def setup(self, run: Setup) -> None:
        from alignrl_text.classifier import Classifier
        from alignrl_text.pretrained import name_of

        loaded = Classifier.load(
            self.model, self.tokenizer, "reward.model", run, trust_remote_code=self.trust_remote_code
        )
        self.digests = {f"The reward model '{name_of(self.model)}'": digest(loaded.parameters())}
        self.classifier = loaded.frozen()
        self.classifier.appends_eos = self._appends_eos(run)

    def _appends_eos(self, run: Setup) -> Literal["plain"] | bool:
        from alignrl_text.classifier import FORMAT_KEY, was_trained_with_eos

        classifier = self.classifier
        eos = classifier.tokenizer.eos_token_id
        if self.append_eos is True and eos is None:
            raise UserError("reward.append_eos is true, but the reward model's tokenizer has no end-of-text token.")
        if self.append_eos != "auto":
            return self.append_eos
        if eos is None or hasattr(classifier.model.config, FORMAT_KEY):
            return False
        if was_trained_with_eos(self.model):
            return "plain"
        if not classifier.template.exists and classifier.encode([""], ["."])[0][-1] != eos:
            run.say(
                "The reward model reads each text with no end-of-text token after it. If it was trained with one, "
                "set reward.append_eos=true."
            )
        return False

    def fingerprints(self) -> dict[str, str]:
        return getattr(self, "digests", {})

    def check_prompts(self, prompts: Sequence[Any], max_new_tokens: int) -> None:
        context = self.classifier.context
        if max_new_tokens >= context:
            raise UserError(f"task.max_new_tokens ({max_new_tokens}) does not fit the reward model's {context} tokens.")
        if self.truncate:
            return
        limit = context - max_new_tokens

        def encode(rows: Sequence[Row]) -> list[list[int]]:
            return self.classifier.encode([row["prompt"] for row in rows], [""] * len(rows))

        counts = token_counts(mapped(lambda prompt: {"prompt": prompt}, prompts), encode, limit)
        if over := int((counts > limit).sum()):
            raise UserError(
                f"{over} of the {len(prompts)} prompts leave no room for {max_new_tokens} new tokens in the reward "
                f"model's {context}; the longest has {counts.max()}. Set reward.truncate=true to cut their start, "
                "or set task.max_prompt_tokens with task.long_prompts=drop."
            )

    def logits(
        self, prompts: Sequence[Prompt], completions: Sequence[Prompt], columns: Mapping[str, list[Any]] = {}
    ) -> Tensor:
        """`[N, labels]`. A chat template gets the rows' `tools` and `chat_template_kwargs` from `columns`."""
        rows = [{name: values[at] for name, values in columns.items()} for at in range(len(prompts))]
        encoded = self.classifier.encode(prompts, completions, rows)
        for at, ids in enumerate(encoded):
            if len(ids) > self.classifier.context:
                encoded[at] = self._truncated(prompts[at], completions[at], rows[at], len(ids))
        return self.classifier.predict(encoded)

    def _truncated(self, prompt: Prompt, completion: Prompt, row: Row, length: int) -> list[int]:
        def encode(start: Prompt) -> list[int]:
            return self.classifier.encode([start], [completion], [row])[0]

        context = self.classifier.context
        start = shortened(prompt, lambda start: len(encode(start)) <= context) if self.truncate else None
        if start is None:
            advice = (
                "Lower task.max_new_tokens." if self.truncate else "Set reward.truncate=true to cut the prompt's start."
            )
            raise UserError(
                f"A prompt and its completion take {length} of the reward model's {context} tokens. {advice}"
            )
        return encode(start)


class LearnedReward(ModelReward):
    """A reward model's raw score for the prompt and its completion, such as `reward-model` trains."""

    name = "model"

    def setup(self, run: Setup) -> None:
        super().setup(run)
        config = self.classifier.model.config
        if config.num_labels != 1:
            raise UserError(
                f"reward.model has {config.num_labels} outputs, and a reward model has one. To use one label's "
                f"probability, set reward.name=classifier and reward.label to one of: "
                f"{', '.join(map(str, config.id2label.values())):.200}."
            )

    def score(self, prompts: list[Any], completions: list[Any], /, **columns: list[Any]) -> list[float]:
        return self.logits(prompts, completions, columns)[:, 0].tolist()


class ClassifierReward(ModelReward):
    """The probability that a classifier gives a label, for the prompt followed by the completion."""

    name = "classifier"

    label: str | None = None
    """The label's name, in any case. A model with a single output needs none, and gives its sigmoid."""

    def setup(self, run: Setup) -> None:
        super().setup(run)
        config = self.classifier.model.config
        labels = {str(name): int(index) for index, name in config.id2label.items()}
        self.independent = len(labels) == 1 or config.problem_type == "multi_label_classification"
        wanted = self.label if self.label is not None or len(labels) > 1 else next(iter(labels))
        matches = [wanted] if wanted in labels else [name for name in labels if name.lower() == str(wanted).lower()]
        if len(matches) != 1:
            given = "is required" if self.label is None else f"cannot be '{self.label}'"
            raise UserError(f"reward.label {given}. The classifier's labels are: {', '.join(labels)}.")
        self.index = labels[matches[0]]

    def score(self, prompts: list[Any], completions: list[Any], /, **columns: list[Any]) -> list[float]:
        logits = self.logits(prompts, completions, columns)
        return (logits.sigmoid() if self.independent else logits.softmax(-1))[:, self.index].tolist()
