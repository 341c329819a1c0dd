"""The reward `judge` and its options."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from alignrl import Component, Location, Reward, Setup, UserError, suggest
from alignrl_text.rewards.judge.messages import INSTRUCTIONS, material, score_in

if TYPE_CHECKING:
    from alignrl_text.rewards.judge.server import Judgement, Server

USUAL_KEY_VARIABLE = "OPENAI_API_KEY"
MOST_FAILED_BATCHES = 3
"""A run stops after so many batches in a row with no judgement, or after one if there has never been any."""


class Judge(Reward):
    """A language model on an OpenAI-compatible server grades each completion by a rubric, from 0 to 1."""

    name = "judge"
    extra_arguments = {"log_metric", "log_extra"}
    none_is_failure = True
    sends_requests = True
    adjustable = {"base_url", "model", "rubric", "api_key_env", "request", "concurrency", "retries", "timeout"}

    base_url: str
    """The server's address, such as `http://localhost:8000/v1`. Prompts and completions are sent there."""
    model: str
    """The judging model's name on that server."""
    rubric: Location
    """What makes a completion good or bad, as text or as the path of a text file."""
    columns: list[str] = []
    """The row's columns that the judge also sees, such as a reference answer."""
    min_score: float = 0
    """The judge's worst score, which gives a reward of 0."""
    max_score: float = 10
    """The judge's best score, which gives a reward of 1."""
    api_key_env: str | None = USUAL_KEY_VARIABLE
    """The name of the environment variable that holds the server's key. With `none`, no key is sent."""
    request: dict[str, Any] = {}
    """More fields for each request, such as `temperature` or `max_tokens`."""
    concurrency: PositiveInt = 64
    """The most requests that each process has open at once."""
    retries: NonNegativeInt = 4
    """How often a request is repeated after a rate limit, a server error, a timeout or a reply with no score."""
    timeout: PositiveFloat = 60
    """The time limit of each request, in seconds."""

    @field_validator("base_url")
    @classmethod
    def _is_address(cls, text: str) -> str:
        address = urlsplit(text)
        if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
            raise ValueError("Give an address that starts with http:// or https://")
        return text

    @field_validator("columns", mode="before")
    @classmethod
    def _one_or_several(cls, columns: Any) -> Any:
        return [columns] if isinstance(columns, str) else columns

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.min_score >= self.max_score:
            raise ValueError("min_score must be below max_score.")
        if taken := sorted(self.request.keys() & {"messages", "model", "stream"}):
            raise ValueError(f"request cannot set '{taken[0]}', which the judge sets itself.")
        return self

    def model_post_init(self, context: Any) -> None:
        self._run: Setup | None = None
        self._server: Server | None = None

    def verify(self, chosen: Mapping[str, Component]) -> None:
        self._server = self._new_server()

    def setup(self, run: Setup) -> None:
        self._run, self._failed_batches_left = run, 1

    def _new_server(self) -> Server:
        if not find_spec("openai"):
            raise UserError("The reward 'judge' needs the openai client, from the extra 'judge': pip install openai")
        from alignrl_text.rewards.judge.server import Server

        return Server(
            base_url=self.base_url,
            key=self._key(),
            model=self.model,
            request=self.request,
            concurrency=self.concurrency,
            retries=self.retries,
            timeout=self.timeout,
            instructions=INSTRUCTIONS.format(rubric=self._rubric_text(), lowest=self.min_score, highest=self.max_score),
            score_in=partial(score_in, lowest=self.min_score, highest=self.max_score),
        )

    def _key(self) -> str | None:
        """No message shows the option's value, which may be the key itself by mistake."""
        key = os.environ.get(self.api_key_env or "", "").strip()
        if not key and self.api_key_env not in (None, USUAL_KEY_VARIABLE):
            raise UserError("reward.api_key_env must be the name of an environment variable that is set.")
        if not (key.isascii() and key.isprintable()):
            raise UserError("The key that reward.api_key_env names has characters that a request cannot carry.")
        return key or None

    def _rubric_text(self) -> str:
        text = self.rubric
        if not isinstance(text, str):
            raise UserError(f"reward.rubric must be text or the path of a file, not {text!r:.80}.")
        if os.path.isfile(text) or re.fullmatch(r"\S+\.\w{1,4}|/.*\.(?:md|txt)", text):  # noqa: PTH113
            try:
                text = Path(text).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UserError(f"reward.rubric cannot be read. {error}") from None
        if not text.strip():
            raise UserError("reward.rubric is empty. Say what makes a completion good or bad.")
        return text.strip()

    async def score(self, prompts: list[Any], completions: list[Any], /, **columns: Any) -> list[float | None]:
        """None is a judgement that failed. Equal samples share one request."""
        for name in self.columns:
            if name not in columns:
                known = columns.keys() - {"completion_ids", *self.extra_arguments}
                raise UserError(f"reward.columns names '{name}', which the rows do not have. {suggest(name, known)}")
        materials = [
            material(prompt, completion, {name: columns[name][at] for name in self.columns})
            for at, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        distinct = [*dict.fromkeys(materials)]
        server = self._server or self._new_server()
        found = dict(zip(distinct, await server.judge_all(distinct), strict=True))
        judgements = [found[one] for one in materials]
        self._report(judgements, columns)
        span = self.max_score - self.min_score
        return [None if one.score is None else (one.score - self.min_score) / span for one in judgements]

    def _report(self, judgements: Sequence[Judgement], columns: Mapping[str, Any]) -> None:
        """Outside a run, a failure is only a None."""
        failures = [one.text for one in judgements if one.score is None]
        if callable(log_metric := columns.get("log_metric")) and judgements:
            log_metric("judge_failed", len(failures) / len(judgements))
        if callable(log_extra := columns.get("log_extra")):
            log_extra("judgement", [one.text for one in judgements])
        if self._run is None:
            return
        is_lost = len(failures) == len(judgements) > 0
        self._failed_batches_left = self._failed_batches_left - 1 if is_lost else MOST_FAILED_BATCHES
        if self._failed_batches_left <= 0:
            raise UserError(f"The reward 'judge' could judge none of {len(judgements)} completions. {failures[0]}")
        if failures:
            self._run.say(
                f"The judge failed on {len(failures)} of {len(judgements)} completions, and the metric judge_failed "
                f"has the share from here on. {failures[0]}",
                once="judge failed",
            )
