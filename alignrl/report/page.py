"""Filling in the page's template."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from alignrl.config.registry import Registry
from alignrl.report.comparison import Cell, evaluation_table, is_number, number
from alignrl.report.groups import Group, Record, differing, grouped
from alignrl.report.logs import first_and_last_samples
from alignrl.report.vocabulary import Vocabulary, stored_classes
from alignrl.run.run import Run
from alignrl.system.errors import UserError, describe
from alignrl.system.terminal import printable

SHOWN_SAMPLES = 8
SHOWN_CHARACTERS = 2000
MAX_COMPARED_FIGURES = 6


@dataclass(frozen=True)
class ReportSection:
    """A plugin's part of a run's report."""

    title: str
    template: str
    """HTML, as a Jinja template. Put anything that a user or a model wrote in `values`, never in here."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """What the template reads. Each is escaped where it is shown."""


def _clipped(text: Any) -> str:
    text, half = str(text), SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


@cache
def _environment() -> jinja2.Environment:
    def spelled_out(value: Any) -> Any:
        return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=spelled_out,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, clipped=_clipped, duration=_duration)
    return environment


@lru_cache(maxsize=32)
def _compiled(template: str) -> jinja2.Template:
    return _environment().from_string(template)


def _duration(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def render(runs: Sequence[Run], registry: Registry) -> str:
    from alignrl.report.charts import Curves, colour

    records = [Record(run) for run in runs]
    groups = grouped(records)
    vocabulary = Vocabulary.of(cls for run in runs for cls in stored_classes(run.config, registry))
    curves = Curves(groups, vocabulary)
    differences = differing(groups)
    template = _environment().get_template("page.html")
    return template.render(
        records=records,
        groups=groups,
        colour=colour,
        table=partial(evaluation_table, vocabulary=vocabulary),
        label=vocabulary.label,
        outcomes=_outcomes(groups, vocabulary),
        charts=curves.charts(),
        constants=curves.constants(),
        window=max(map(curves.window, groups)),
        samples={record: _samples(record) for group in groups for record in group.records[:1]},
        sections={record: list(_sections(record, registry)) for group in groups for record in group.records[:1]},
        differences=differences,
        shared={
            k: v for k, v in (records[0] if len(records) == 1 else groups[0]).options.items() if k not in differences
        },
        problems=list(dict.fromkeys(registry.problems)),
    )


def _outcomes(groups: Sequence[Group], vocabulary: Vocabulary) -> dict[str, list[Cell]]:
    """Each final figure for each group: the mean and standard deviation over its finished seeds."""

    def cell(group: Group, name: str) -> Cell:
        values = [r.result[name] for r in group.records if r.result and is_number(r.result.get(name))]
        if len(values) < 2:
            return Cell(number(values[0]) if values else "")
        return Cell(number(statistics.mean(values)), f"± {statistics.stdev(values):.2g}")

    results = [record.result or {} for group in groups for record in group.records]
    names = {name: None for result in results for name, value in result.items() if isinstance(value, float)}
    leading = vocabulary.in_order(names)[:MAX_COMPARED_FIGURES]
    return {name: [cell(group, name) for group in groups] for name in leading}


def _samples(record: Record) -> dict[str, Any]:
    """The evaluation's completions, paired with the starting policy's; failing those, some from training."""
    result = record.result or {}
    if after := result.get("samples", [])[:SHOWN_SAMPLES]:
        before = result.get("before", {}).get("samples", [])[:SHOWN_SAMPLES]
        if [sample["prompt"] for sample in before] == [sample["prompt"] for sample in after]:
            return {"headings": ["Before", "After"], "rows": list(zip(before, after, strict=True))}
        return {"headings": ["Completion"], "rows": [(sample,) for sample in after]}
    logged = [sample for end in first_and_last_samples(record.run.path) for sample in end[: SHOWN_SAMPLES // 2]]
    return {"headings": ["Completion"], "rows": [(sample,) for sample in logged]}


def _sections(record: Record, registry: Registry) -> Iterator[tuple[str, Markup]]:
    """One plugin's failure costs its own section, and the page says why."""
    try:
        for plugin, section in registry.contributions("alignrl_report_sections", run=record.run):
            try:
                yield section.title, Markup(_compiled(section.template).render(section.values))
            except Exception as error:
                registry.problems.append(f"A report section of {plugin} failed. {describe(error)}")
    except UserError as error:
        registry.problems.append(str(error))
