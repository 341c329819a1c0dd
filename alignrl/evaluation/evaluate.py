"""Measuring a finished run's model again, beside the policy that it started from."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from alignrl.config.defaults import USER
from alignrl.config.raw import PYTHON_OBJECT, shown
from alignrl.config.resolve import configure
from alignrl.interfaces.options import EvaluationOnly
from alignrl.report.comparison import Figures, compare, evaluation_table
from alignrl.report.groups import flattened
from alignrl.report.vocabulary import Vocabulary
from alignrl.run.provenance import Inputs, model_provenance, reward_name
from alignrl.run.run import Run
from alignrl.run.setup import Setup
from alignrl.system.errors import UserError
from alignrl.system.files import count_lines, read_json, write_json
from alignrl.system.modes import default_modes
from alignrl.system.terminal import one_line
from alignrl.training.display import Display
from alignrl.training.trainer import measure

SHOWN_SAMPLES = 3


@default_modes()
def evaluate(path: str | Path, /, *, plugins: Sequence[Any] = (), quiet: bool = False, **overrides: Any) -> Figures:
    """Evaluate a run's `model/`, and return the figures that go into its `evaluation.json`.

    Overrides are as for `train`: a `reward` judges both policies by another measure, and the task's options can give
    other data to evaluate on. Pass again any object that `config.toml` could not hold.
    """
    run = Run(path, plugins=plugins, **overrides)
    provenance, summary = model_provenance(run), read_json(run.path / "summary.json")
    config = configure(run.path / "config.toml", plugins=plugins, **overrides)
    for kind in ("task", "algorithm"):
        trained = run.config.get(kind, {}).get("name", PYTHON_OBJECT)
        if trained not in (PYTHON_OBJECT, config.components()[kind].name):
            raise UserError(f"An evaluation cannot change {kind}.name: the model was saved by '{trained}'.")
    display = Display(Vocabulary.of(config.components().values()), quiet=quiet)
    setup = Setup(config, display.say)
    display.console.quiet |= not setup.processes.is_main

    config.task.evaluating(run)
    with setup.started():
        inputs = Inputs(setup)
        before = measure(setup) if setup.algorithm.evaluates_start else None
        setup.algorithm.adopt(run.model_folder)
        result = compare(measure(setup), before)

    free = [f"task.{option}" for option in config.task.marked(EvaluationOnly)]
    replaced = [name for name in free if config.sources.get(name) == USER]
    changed = [name for name in inputs.changed_since(provenance["inputs"] or {}) if name not in replaced]
    result["inputs"] = inputs.digests
    if provenance["iterations"] is not None:
        result["iterations"] = provenance["iterations"]
    has_edited_reward = any(name.startswith(reward_name(reward)) for name in changed for reward in config.rewards)
    is_same_model = summary and summary.get("iterations") == provenance["iterations"]
    if is_same_model and (has_edited_reward or _judged_otherwise(run, summary, setup, result)):
        result["second_reward"] = " and ".join(reward.title for reward in config.rewards)
        result["training_reward"] = _rewards_only(compare(summary, summary.get("before")))
    result["notes"] = [*_provenance_notes(run, provenance, changed), *_disagreements(result)]
    if setup.processes.is_main:
        for line in _lines(result, display.vocabulary):
            display.say(line)
        try:
            write_json(run.evaluation_file, result)
            display.say(f"Saved in {run.evaluation_file}")
        except OSError as error:
            display.say(f"Not saved in {run.path}: {error.strerror}.")
    return result


def _provenance_notes(run: Run, provenance: Figures, changed: Sequence[str]) -> Iterator[str]:
    yield from (f"{name} is not what the run trained with." for name in changed)
    if provenance["inputs"] is None:
        yield "The run has no record of its data and starting model, so a change in either would go unnoticed."
    iteration, logged = provenance["iterations"], count_lines(run.path / "metrics.jsonl")
    if not run.picked and (iteration is None or iteration < logged):
        which = "an earlier finish" if iteration is None else f"iteration {iteration}"
        yield (
            f"The run has trained on to iteration {logged}, and these figures are of the model from {which}. "
            f"To export the later one: alignrl resume {run.path} iterations={logged}"
        )


def _judged_otherwise(run: Run, summary: Figures, setup: Setup, result: Figures) -> bool:
    """Whether the rewards have been replaced. Two Python functions look alike in a config, so titles count too."""

    def titles(figures: Figures) -> list[str]:
        return [title for sample in figures.get("samples", [])[:1] for title in sample.get("rewards", {})]

    # An option that the saved config lacks is newer than the run.
    saved, now = (flattened(shown(tables.get("reward")), "reward") for tables in (run.config, setup.config.tables()))
    return not saved.items() <= now.items() or titles(summary) != titles(result)


def _rewards_only(result: Figures) -> Figures:
    kept = {name: result[name] for name in ("reward", "reward_interval") if name in result}
    return kept | {stage: _rewards_only(result[stage]) for stage in ("before", "change") if stage in result}


def _disagreements(result: Figures) -> Iterator[str]:
    """Say so where the training reward clearly rose and another did not."""
    change = result.get("change", {})
    trained = result.get("training_reward", result).get("change", {}).get("reward_interval")
    if not trained or trained[0] <= 0:
        return
    for name in [name for name in change if name.partition("/")[0] == "reward"]:
        interval = change.get(f"{name}_interval")
        which = "the second reward" if name == "reward" else f"'{name.partition('/')[2]}'"
        if interval and interval[1] < 0:
            yield f"The training reward rose while {which} fell. That is a sign of reward hacking: read the samples."
        elif interval and interval[0] <= 0 and "training_reward" in result:
            yield f"The training reward rose, but {which} shows no clear gain."


def _lines(result: Figures, vocabulary: Vocabulary) -> Iterator[str]:
    heading = ["before", "after", "change"] if "before" in result else ["result"]
    table = evaluation_table(result, vocabulary)
    rows = [["", *heading], *([one_line(name), *map(str, cells)] for name, cells in table.items())]
    widths = [max(len(row[at]) for row in rows if at < len(row)) for at in range(len(rows[0]))]
    for row in rows:
        yield "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()
    if any(value for name, value in result.items() if name.endswith("_interval")):
        yield "\nBrackets hold 95% confidence intervals."
    samples, earlier = result.get("samples", []), result.get("before", {}).get("samples", [])
    if "iterations" in result:
        yield f"The model is from iteration {result['iterations']}."
    if "evaluated_on" in result:
        prompts = len({str(sample["prompt"]) for sample in samples})
        size = f": {len(samples):,} completions of {prompts:,} prompts" if samples else ""
        yield f"Evaluated on {result['evaluated_on']}{size}."
    if "second_reward" in result:
        yield f"The reward here is {result['second_reward']}. The training reward is from the run's summary."
    for at, sample in enumerate(samples[:SHOWN_SAMPLES]):
        yield f"\n{one_line(str(sample['prompt']))[-200:]}"
        if at < len(earlier) and earlier[at]["prompt"] == sample["prompt"]:
            yield f"  before ▸{one_line(str(earlier[at]['completion'])):.300}"
        yield f"  after  ▸{one_line(str(sample['completion'])):.300}"
    yield from (f"\n{note}" for note in result["notes"])
