"""Filling in the page's template."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from alignrl.config.registry import Registry
from alignrl.report.comparison import examples
from alignrl.report.curves import Curves
from alignrl.report.groups import Record, differing, grouped, vocabulary_of
from alignrl.report.logs import first_and_last_samples
from alignrl.report.outcomes import Outcomes
from alignrl.report.tables import evaluation_table, number
from alignrl.run.run import Run
from alignrl.system.errors import UserError, describe
from alignrl.system.terminal import printable

SHOWN_SAMPLES = 8
SHOWN_CHARACTERS = 2000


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
    from alignrl.report.charts import colour, dashes, drawn

    records = [Record(run, registry) for run in runs]
    groups, vocabulary = grouped(records), vocabulary_of(records)
    curves = Curves(groups)
    differences = differing(groups)
    sections = {record: list(_sections(record, registry)) for group in groups for record in group.records[:1]}
    template = _environment().get_template("page.html")
    return template.render(
        records=records,
        groups=groups,
        colour=colour,
        dashes=dashes,
        label=vocabulary.label,
        table=lambda result: evaluation_table(records[0].with_intervals(result), vocabulary),
        outcomes=Outcomes.of(groups) if len(records) > 1 else None,
        charts=drawn(curves.charts()),
        constants=curves.constants(),
        window=max(map(curves.window, groups)),
        samples={record: _samples(record) for record in sections},
        sections=sections,
        differences=differences,
        shared={
            k: v for k, v in (records[0] if len(records) == 1 else groups[0]).options.items() if k not in differences
        },
        problems=list(dict.fromkeys(registry.problems)),
    )


def _samples(record: Record) -> dict[str, Any]:
    """The evaluation's completions, paired with the starting policy's; failing those, some from training."""
    if rows := examples(record.result or {}, SHOWN_SAMPLES):
        return {"headings": ["Before", "After"] if len(rows[0]) > 1 else ["Completion"], "rows": rows}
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
