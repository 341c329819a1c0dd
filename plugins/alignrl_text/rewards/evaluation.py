"""Asking the rewards about completions, and checking what they answer."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any, cast

from alignrl import Processes, Reward, RewardError, UserError, describe
from alignrl_text.chat import plain_text
from alignrl_text.data import as_messages
from alignrl_text.data.digest import rows_digest
from alignrl_text.episode import Episode

MAX_SCORE = 1e30
"""Anything larger would overflow fp32 on its way into a loss."""


def titles(rewards: Sequence[Reward]) -> list[str]:
    counts = Counter(reward.title for reward in rewards)
    return [r.title if counts[r.title] == 1 else f"{r.title}.{index}" for index, r in enumerate(rewards)]


def with_rewards(episodes: list[Episode], rewards: Sequence[Reward], processes: Processes) -> list[Episode]:
    """The episodes, each paid the weighted sum of its scores. Every process calls this with its own."""
    scores: list[dict[str, float | None]] = [{} for _ in episodes]
    with processes.together():
        for reward, title in zip(rewards, titles(rewards), strict=True) if episodes else ():
            for own, score in zip(scores, _ask(reward, episodes), strict=True):
                own[title] = score
    shares = processes.gather(scores)
    everyone = [own for share in shares for own in share]
    rows: Sequence[Hashable] = range(len(everyone))
    if any(None in own.values() for own in everyone):
        # A missing score changes the totals of its row's other samples, which other processes may hold.
        mine = [(rows_digest([one.row]), tuple(one.turns[0].observation_ids)) for one in episodes]
        rows = [row for share in processes.gather(mine) for row in share]
    totals = weighted_sums(rewards, everyone, rows)[sum(map(len, shares[: processes.rank])) :]
    return [episode.rewarded(total, own) for episode, own, total in zip(episodes, scores, totals, strict=False)]


def weighted_sums(
    rewards: Sequence[Reward], scores: Sequence[Mapping[str, float | None]], groups: Sequence[Hashable]
) -> list[float | None]:
    """Each sample's total, or None if no reward applies to it.

    Leaving a missing score out of one sample's sum would read it as 0 beside the others in its group. So a reward that
    some of a group lack gives all of them the mean of its scores, and cannot rank them.
    """
    weights = {title: reward.weight for reward, title in zip(rewards, titles(rewards), strict=True)}
    # One that is only logged must not give a total of 0 to a sample that the others do not apply to.
    weights = {title: weight for title, weight in weights.items() if weight} or weights
    scored: dict[Hashable, list[int]] = defaultdict(list)
    for at, group in enumerate(groups):
        if any(scores[at][title] is not None for title in weights):
            scored[group].append(at)
    totals: dict[int, float] = defaultdict(float)
    for members in scored.values():
        for title, weight in weights.items():
            known = [score for at in members if (score := scores[at][title]) is not None]
            if known and len(known) < len(members):
                known = [fmean(known)] * len(members)
            for at, score in zip(members, known, strict=False):
                totals[at] += weight * score
    return [totals.get(at) for at in range(len(scores))]


def _call(reward: Reward, completions: list[Episode]) -> Any:
    # Fresh copies, so that a function that edits its arguments changes neither the data nor the batch.
    names = dict.fromkeys(name for done in completions for name in done.row if name not in ("prompts", "completions"))
    columns = {name: [_copied(done.row.get(name)) for done in completions] for name in names}
    texts = [
        done.text if isinstance(done.row["prompt"], str) else as_messages(done.text, "assistant")
        for done in completions
    ]
    columns["completion_ids"] = [done.action_ids for done in completions]
    return reward.score(columns.pop("prompt"), texts, **columns)


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _shown(completion: Episode) -> str:
    return f"the prompt {plain_text(completion.row['prompt'])!r:.80} with the completion {completion.text!r:.200}"


def _culprit(reward: Reward, completions: list[Episode], error: BaseException) -> str:
    """Find by halving a sample that is enough to raise the error."""

    def fails(part: list[Episode]) -> bool:
        try:
            _call(reward, part)
        except (Exception, SystemExit) as again:
            return type(again) is type(error)
        return False

    while len(completions) > 1:
        middle = len(completions) // 2
        failing = next(filter(fails, (completions[:middle], completions[middle:])), None)
        if failing is None:
            return f"a batch that starts with {_shown(completions[0])}"
        completions = failing
    return _shown(completions[0])


def _ask(reward: Reward, completions: list[Episode]) -> list[float | None]:
    who = f"The reward '{reward.title}'"
    try:
        answer = _call(reward, completions)
    except UserError as error:
        raise RewardError(str(error)) from error
    except (Exception, SystemExit) as error:  # a reward may run the model's code, which may call exit()
        columns = ", ".join(repr(name) for name in completions[0].row if name != "prompt")
        hint = f" The row's columns are {columns:.300}." if columns and isinstance(error, KeyError) else ""
        raise RewardError(f"{who} raised {describe(error)} on {_culprit(reward, completions, error)}.{hint}") from error
    scores = answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(scores, list | tuple) or len(scores) != len(completions):
        found = f"{len(scores)} scores" if isinstance(scores, list | tuple) else f"{scores!r:.60}"
        raise RewardError(f"{who} returned {found} for {len(completions)} completions. Return a list with one each.")
    checked = []
    for completion, given in zip(completions, scores, strict=True):
        score = given.tolist() if hasattr(given, "tolist") else given
        if score is not None and not (isinstance(score, Real) and -MAX_SCORE <= cast(float, score) <= MAX_SCORE):
            advice = "Return shape (B,), not (B, 1)." if isinstance(score, list) else "Return a finite number, or None."
            raise RewardError(f"{who} returned {score!r:.60} for {_shown(completion)}. {advice}")
        checked.append(None if score is None else float(score))
    return checked
