"""Saying which sample made a reward raise."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from alignrl import Reward, RewardError, UserError, describe
from alignrl_text.chat import plain_text
from alignrl_text.episode import Episode
from alignrl_text.rewards.arguments import Log, Progress, prepared_call
from alignrl_text.rewards.traffic import traffic

LONGEST_LOCAL_WAIT = 0.25
"""A call that was idle for more seconds may have sent requests unseen, from another process or a native library."""


def shown(episode: Episode) -> str:
    return f"the prompt {plain_text(episode.row['prompt'])!r:.80} with the completion {episode.text!r:.200}"


@contextmanager
def explaining(reward: Reward, episodes: Sequence[Episode], progress: Progress) -> Iterator[None]:
    """Turn what the reward raises into a `RewardError`. It is called again only if it has never sent a request."""
    sent, idle = traffic().count(), _idle_seconds()
    try:
        try:
            yield
        finally:
            if traffic().count() > sent:
                vars(reward)["sends_requests"] = True
    except UserError as error:
        raise RewardError(str(error)) from error
    except (Exception, SystemExit) as error:  # a reward may run the model's code, which may call exit()
        if reward.sends_requests or _idle_seconds() - idle > LONGEST_LOCAL_WAIT:
            culprit = _from_traceback(episodes, error)
        else:
            culprit = _by_halving(reward, episodes, progress, error)
        columns = ", ".join(repr(name) for name in episodes[0].row if name != "prompt")
        hint = f" The row's columns are {columns:.300}." if columns and isinstance(error, KeyError) else ""
        raise RewardError(f"The reward '{reward.title}' raised {describe(error)} on {culprit}.{hint}") from error


def _idle_seconds() -> float:
    return time.perf_counter() - time.thread_time()


def _some_of(episodes: Sequence[Episode]) -> str:
    return shown(episodes[0]) if len(episodes) == 1 else f"a batch that starts with {shown(episodes[0])}"


def _by_halving(reward: Reward, episodes: Sequence[Episode], progress: Progress, error: BaseException) -> str:
    """A sample that is enough to raise the error."""

    def fails(part: Sequence[Episode]) -> bool:
        try:
            prepared_call(reward, part, progress, Log())()
        except (Exception, SystemExit) as again:
            return type(again) is type(error)
        return False

    while len(episodes) > 1:
        middle = len(episodes) // 2
        failing = next(filter(fails, (episodes[:middle], episodes[middle:])), None)
        if failing is None:
            break
        episodes = failing
    return _some_of(episodes)


def _from_traceback(episodes: Sequence[Episode], error: BaseException) -> str:
    """The sample whose completion was in a variable of the innermost function that held just one."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    by_text = {id(episode.text): episode for episode in episodes}
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        held = by_text.keys() & {id(_text_in(value)) for value in frame.f_locals.values()}
        if len(held) == 1 < len(episodes):
            return f"a batch, probably at {shown(by_text[held.pop()])}"
    return _some_of(episodes)


def _text_in(value: Any) -> Any:
    """A completion is a text, or a list of one message."""
    message = value[0] if type(value) is list and len(value) == 1 else value
    return message.get("content") if type(message) is dict else message
