"""A policy's evaluation beside its starting policy's, with confidence intervals."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from alignrl.report.vocabulary import Vocabulary

EVALUATION = "evaluation.json"
CONFIDENCE = 0.95
Figures = dict[str, Any]
Interval = list[float] | None


def _quantile(count: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))


def mean_interval(values: Sequence[float], prompts: Sequence[Hashable], *, share: bool = False) -> Interval:
    """The interval of a mean, counting the samples of one prompt as a cluster. None for fewer than two prompts.

    With G prompts and n samples, the variance is G/(G-1) Σ_g (Σ_i∈g (x_i − mean))² / n², and the quantile is
    Student's at G − 1. A `share` lies in [0, 1] and gets Wilson's interval, which is still wide when all are 1.
    """
    numbers: dict[Hashable, int] = {}
    clusters = [numbers.setdefault(prompt, len(numbers)) for prompt in prompts]
    if (count := len(numbers)) < 2:
        return None
    mean, t = float(np.mean(values)), _quantile(count)
    totals = np.bincount(clusters, np.subtract(values, mean))
    variance = count / (count - 1) * float(totals @ totals) / len(values) ** 2
    if not share:
        return [mean - t * math.sqrt(variance), mean + t * math.sqrt(variance)]
    size = min(mean * (1 - mean) / variance, len(values)) if variance > 1e-20 else count
    centre, radius = mean + t**2 / (2 * size), t * math.sqrt(mean * (1 - mean) / size + t**2 / (4 * size**2))
    return [max(0.0, (centre - radius) / (1 + t**2 / size)), min(1.0, (centre + radius) / (1 + t**2 / size))]


def diversity(completions: Sequence[str]) -> float:
    """The share of word pairs, over all completions, that are distinct. A text's start and end count as words."""
    pairs = [pair for completion in completions for pair in pairwise(["", *completion.split(), ""])]
    return len(set(pairs)) / len(pairs)


def _estimate(
    name: str, values: Sequence[float | None], prompts: Sequence[str], *, share: bool | None = None
) -> Figures:
    known = [(value, prompt) for value, prompt in zip(values, prompts, strict=True) if value is not None]
    if not known:
        return {}
    numbers, clusters = zip(*known, strict=True)
    share = set(numbers) <= {0, 1} if share is None else share
    return {name: float(np.mean(numbers)), f"{name}_interval": mean_interval(numbers, clusters, share=share)}


def _scores(samples: Sequence[Figures]) -> dict[str, list[float | None]]:
    """The total, and each reward's own score where there are several."""
    scores = {"reward": [sample.get("reward") for sample in samples]}
    if len(titles := samples[0].get("rewards", {})) > 1:
        scores |= {f"reward/{title}": [sample["rewards"].get(title) for sample in samples] for title in titles}
    return scores


def _described(result: Mapping[str, Any]) -> Figures:
    figures = dict(result)
    if samples := result.get("samples"):
        prompts = [str(sample["prompt"]) for sample in samples]
        for name, values in _scores(samples).items():
            estimate = _estimate(name, values, prompts)
            # A task may know its figure exactly, and show samples only as examples.
            if estimate and (result.get(name) is None or math.isclose(result[name], estimate[name], abs_tol=1e-6)):
                figures |= estimate
        figures["diversity"] = diversity([str(sample["completion"]) for sample in samples])
    elif result.get("reward_std") is not None and (episodes := result.get("episodes", 0)) > 1:
        radius = _quantile(episodes) * result["reward_std"] / math.sqrt(episodes - 1)
        figures["reward_interval"] = [result["reward"] - radius, result["reward"] + radius]
    return figures


def compare(after: Mapping[str, Any], before: Mapping[str, Any] | None) -> Figures:
    """`after` with intervals and diversity; given `before`, also `before`, `change` and `win_rate`."""
    result = _described(after)
    if before is None:
        return result
    start = result["before"] = _described(before)
    change = result["change"] = {
        name: value - start[name]
        for name, value in result.items()
        if isinstance(value, float) and isinstance(start.get(name), float)
    }
    new, old = after.get("samples") or [], before.get("samples") or []
    prompts = [str(sample["prompt"]) for sample in new]
    if prompts and prompts == [str(sample["prompt"]) for sample in old]:
        earlier = _scores(old)
        for name, values in _scores(new).items():
            if name in earlier and f"{name}_interval" in result:
                gains = [None if a is None or b is None else a - b for a, b in zip(values, earlier[name], strict=True)]
                change |= _estimate(name, gains, prompts, share=False)
                if name == "reward":
                    wins = [None if gain is None else float(np.sign(gain) + 1) / 2 for gain in gains]
                    result |= _estimate("win_rate", wins, prompts, share=True)
    return result


@dataclass(frozen=True)
class Cell:
    value: str = ""
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.value} {self.interval}".strip()


def number(value: Any, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign},.0f}" if isinstance(value, int) or 1e3 <= abs(value) < 1e9 else f"{value:{sign}.4g}"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def table(result: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, list[Cell]]:
    """A comparison's figures by name: before, after and change, or the result alone."""

    def cell(figures: Mapping[str, Any], name: str, sign: str = "") -> Cell:
        interval = figures.get(f"{name}_interval")
        bounds = f"[{number(interval[0], sign)}, {number(interval[1], sign)}]" if interval else ""
        return Cell(number(figures.get(name), sign), bounds)

    names = vocabulary.in_order(name for name, value in result.items() if is_number(value) and name != "iterations")
    if "before" not in result:
        return {name: [cell(result, name)] for name in names}
    return {
        name: [cell(result["before"], name), cell(result, name), cell(result["change"], name, "+")] for name in names
    }


def evaluation_table(result: Figures, vocabulary: Vocabulary) -> dict[str, list[Cell]]:
    """`table`, with the figure that the run itself recorded under its own reward."""
    trained = table(result.get("training_reward", {}), vocabulary)
    return table(result, vocabulary) | ({"training reward": trained["reward"]} if "reward" in trained else {})
