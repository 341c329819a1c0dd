"""Requests to an OpenAI-compatible server. Only this module imports the `openai` client."""

import asyncio
import json
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import openai

from alignrl import UserError

FIRST_PAUSE, LONGEST_PAUSE, LONGEST_REQUESTED_PAUSE = 0.5, 8.0, 60.0
TEMPORARY_STATUSES = (408, 409, 429)
"""These and every status from 500 on may go away by themselves."""
SETUP_ADVICE = {
    401: "Check the key, in the environment variable that reward.api_key_env names.",
    402: "Check the account's credit.",
    404: "Check reward.model, and reward.base_url, which usually ends in /v1.",
    405: "Check reward.base_url, which usually ends in /v1.",
}
"""With these, every other request would fail too."""
NO_KEY = "none"
"""The client refuses an empty key, and would look for another in the environment."""
_jitter = random.Random()  # the global generator belongs to the run's seed


@dataclass(frozen=True)
class Judgement:
    score: float | None
    text: str
    """The reply, or with no score what went wrong."""


@dataclass(frozen=True)
class Failure:
    reason: str
    is_temporary: bool = True
    pause: float = 0.0
    """The seconds that the server asked for."""


@dataclass(frozen=True, repr=False)
class Server:
    base_url: str
    key: str | None
    model: str
    request: Mapping[str, Any]
    concurrency: int
    retries: int
    timeout: float
    instructions: str
    score_in: Callable[[str], float | None]

    async def judge_all(self, materials: Sequence[str]) -> list[Judgement]:
        slots, key = asyncio.Semaphore(self.concurrency), self.key or NO_KEY
        client = openai.AsyncOpenAI(
            base_url=self.base_url,
            api_key=key,
            default_headers={"Authorization": f"Bearer {key}"},  # else OPENAI_CUSTOM_HEADERS could replace it
            # The client's own would cover neither a reply that trickles in nor one that holds no score.
            max_retries=0,
            timeout=None,
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )

        async def judge(material: str) -> Judgement:
            async with slots:  # held through a pause, so that a server that is overloaded gets fewer requests
                return await self._judge(client, material)

        try:
            async with client, asyncio.TaskGroup() as group:
                tasks = [group.create_task(judge(material)) for material in materials]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _judge(self, client: openai.AsyncOpenAI, material: str) -> Judgement:
        outcome, pause = await self._attempt(client, material), FIRST_PAUSE
        for _ in range(self.retries):
            if isinstance(outcome, Judgement) or not outcome.is_temporary:
                break
            await asyncio.sleep(max(outcome.pause, pause * _jitter.uniform(0.5, 1)))
            outcome, pause = await self._attempt(client, material), min(2 * pause, LONGEST_PAUSE)
        return outcome if isinstance(outcome, Judgement) else Judgement(None, outcome.reason)

    async def _attempt(self, client: openai.AsyncOpenAI, material: str) -> Judgement | Failure:
        try:
            async with asyncio.timeout(self.timeout):
                response = await client.chat.completions.with_raw_response.create(
                    model=self.model,
                    messages=[{"role": "system", "content": self.instructions}, {"role": "user", "content": material}],
                    extra_body=self.request,
                )
        except TimeoutError:
            return Failure(f"No reply came within {self.timeout:g} seconds (reward.timeout).")
        except openai.APIStatusError as error:
            status = error.status_code
            reason = f"The judge's server answered {status}: {self._without_key(error.response.text)!r:.300}."
            if status not in SETUP_ADVICE:
                return Failure(reason, status in TEMPORARY_STATUSES or status >= 500, _pause(error.response.headers))
        except openai.APIError as error:
            return Failure(self._without_key(f"The connection failed: {error.__cause__ or error!r}."))
        else:
            return self._read(response.text)
        raise UserError(f"{reason} {SETUP_ADVICE[status]}")  # out here, it is not chained to a text that holds the key

    def _read(self, body: str) -> Judgement | Failure:
        try:
            choice = json.loads(body)["choices"][0]
            reply = choice["message"]["content"] or ""
        except ValueError, LookupError, TypeError, RecursionError:
            reply = None
        if not isinstance(reply, str):
            return Failure(f"The reply is not a chat completion: {self._without_key(body)!r:.300}.")
        if choice.get("finish_reason") == "length":  # a score of 10 may have been cut to 1
            return Failure("The reply was cut off. Allow more tokens in reward.request.")
        if (score := self.score_in(reply)) is None:
            return Failure(f"The reply does not end in a score on the scale: {self._without_key(reply)[-300:]!r}.")
        return Judgement(score, self._without_key(reply))

    def _without_key(self, text: str) -> str:
        """Servers quote the key that they refuse."""
        return text.replace(self.key, "<secret>") if self.key else text


def _pause(headers: Mapping[str, str]) -> float:
    for name, unit in [("retry-after-ms", 1e-3), ("retry-after", 1)]:
        with suppress(KeyError, ValueError):
            return min(LONGEST_REQUESTED_PAUSE, max(0.0, float(headers[name]) * unit))
    return 0.0
