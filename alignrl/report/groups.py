"""Which runs are repeats of one experiment, and what to call each experiment."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from alignrl.config.raw import shown
from alignrl.config.registry import Registry
from alignrl.interfaces.algorithm import Algorithm
from alignrl.report.comparison import EVALUATION, Result, compare, is_number
from alignrl.report.estimates import Estimate
from alignrl.report.logs import History
from alignrl.report.vocabulary import Vocabulary, stored_classes
from alignrl.run.run import Run
from alignrl.system.files import read_json

MAX_LABEL_OPTIONS = 3
TRAINING = "training "
"""Starts the name of a metric's mean over the last tenth of training."""
BEST = "best model's "
"""Starts the name of a metric of the best validated model."""


def flattened(value: Any, key: str = "") -> dict[str, str]:
    """A config as the command line would write it: dotted keys, and values as text."""
    if isinstance(value, list) and key == "reward":
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and value:
        return {k: v for name, item in value.items() for k, v in flattened(item, f"{key}.{name}".lstrip(".")).items()}
    return {key: str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)}


class Record:
    """All that a page shows of one run, read once."""

    def __init__(self, run: Run, registry: Registry) -> None:
        self.run, self.name = run, run.path.name
        tables = run.config
        self.options, self.classes = flattened(shown(tables)), stored_classes(tables, registry)
        option = next((cls.repeats_option for cls in self.classes if issubclass(cls, Algorithm)), None)
        self.repeats: int = tables.get("algorithm", {}).get(option, 1)
        """How many independent learners its metrics are the mean of."""
        self.history = History.read(run.path / "metrics.jsonl")
        self.validation = History.read(run.path / "validation.jsonl")
        self.validates_on_training = any(line.get("source") == "training" for line in run.validation[-1:])
        self.is_finished = run.finished
        summary, evaluation = read_json(run.path / "summary.json"), read_json(run.path / EVALUATION)
        self.result = compare(summary, summary.get("before")) if summary else None
        self.evaluation = evaluation if summary and evaluation and _is_current(evaluation, summary, run.path) else None
        best = summary.get("best")
        self.best = compare(best, best.get("last", summary)) if best else None
        """Beside the last model, as that was measured on the same data."""

    @cached_property
    def final(self) -> Result:
        """How it ended: the result's metrics, the best model's, and those of the end of training."""
        if not self.result:
            return {}
        late = self.history.last_tenth() if self.is_finished else {}
        best = {BEST + name: value for name, value in (self.best or self.result).items()}
        return {TRAINING + name: value for name, value in late.items()} | best | self.result

    def with_intervals(self, result: Result) -> Result:
        """The result with an interval in place of each standard error over the run's learners."""
        result = dict(result)
        for name in [name for name in result if is_number(result.get(f"{name}_stderr")) and self.repeats > 1]:
            stderr = result.pop(f"{name}_stderr")
            if is_number(result[name]):
                result[f"{name}_interval"] = Estimate(result[name], stderr, self.repeats - 1).interval
        return result


def vocabulary_of(records: Sequence[Record]) -> Vocabulary:
    return Vocabulary.of(cls for record in records for cls in record.classes)


def _is_current(evaluation: Result, summary: Result, folder: Path) -> bool:
    """One made before a resume is about a model that has since been replaced."""
    if "iterations" in evaluation:
        return bool(evaluation["iterations"] >= summary.get("iterations", 0))
    return (folder / EVALUATION).stat().st_mtime >= (folder / "summary.json").stat().st_mtime  # format 1


@dataclass
class Group:
    """Runs that differ only in their seed."""

    options: dict[str, str]
    records: list[Record] = field(default_factory=list)
    label: str = ""

    @property
    def size(self) -> str:
        """Its seeds, and the learners of each, in words."""
        count, repeats = len(self.records), self.records[0].repeats
        seeds = f"{count} seed{'s' * (count > 1)}"
        return seeds if repeats == 1 else f"{repeats:,} runs" + f" for each of {seeds}" * (count > 1)


def grouped(records: Sequence[Record]) -> list[Group]:
    names = Counter(record.name for record in records)
    groups: list[Group] = []
    for record in records:
        if names[record.name] > 1:
            record.name = f"{record.run.path.parent.name}/{record.name}"
        options = {key: value for key, value in record.options.items() if key != "seed"}
        seed = record.options.get("seed")
        # The same seed twice is no second sample: those runs differ in code or in a Python object.
        alike = (g for g in groups if g.options == options and all(r.options.get("seed") != seed for r in g.records))
        if (group := next(alike, None)) is None:
            groups.append(group := Group(options))
        group.records.append(record)
    _label(groups)
    return groups


def differing(groups: Sequence[Group]) -> list[str]:
    """The options that are not the same in all groups, components' names first."""
    keys = dict.fromkeys(key for group in groups for key in group.options)
    found = [key for key in keys if len({group.options.get(key) for group in groups}) > 1]
    return sorted(found, key=lambda key: not key.endswith(".name"))


def _label(groups: Sequence[Group]) -> None:
    """Every differing option if they are few, and otherwise just enough to tell the groups apart."""

    def distinct(keys: Sequence[str]) -> int:
        return len({tuple(map(group.options.get, keys)) for group in groups})

    keys = differing(groups)
    shared = [key for key in keys if all(key in group.options for group in groups)]
    if distinct(shared) == distinct(keys):  # an option that only one algorithm has follows from its name
        keys = shared
    if len(keys) > MAX_LABEL_OPTIONS:
        candidates, keys = keys, []
        for key in candidates:
            if distinct([*keys, key]) > distinct(keys):
                keys.append(key)
    labels = [", ".join(f"{key}={group.options[key]}" for key in keys if key in group.options) for group in groups]
    for group, label in zip(groups, labels, strict=True):
        folders = ", ".join(record.name for record in group.records)
        group.label = label if label and labels.count(label) == 1 else f"{label} ({folders})" if label else folders
