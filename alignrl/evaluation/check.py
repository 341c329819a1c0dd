"""`alignrl check`: running the plugins' checks on one component."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from alignrl.config.raw import RawConfig, normalise
from alignrl.config.registry import Registry
from alignrl.interfaces.component import Component, refuse_if_abstract
from alignrl.system.errors import RunError, UserError, describe, suggest
from alignrl.system.terminal import printable

OWN_PLUGIN = "One of your own must be installed, or its file given with --plugin."


class CheckFailed(AssertionError):
    """A component is wrong. From `check`, `findings` holds the result of every check."""

    findings: Sequence[Finding] = ()


class NotApplicable(Exception):
    """Raised by a check that cannot examine this component, with the reason."""


@dataclass(frozen=True)
class Subject:
    """The component under examination."""

    cls: type[Component]
    options: RawConfig = field(default_factory=dict)
    plugins: Sequence[Any] = ()
    """The plugin files and objects that `configure` must be given."""

    @property
    def kind(self) -> str:
        return self.cls.kind

    @property
    def title(self) -> str:
        return f"{self.kind} {getattr(self.cls, 'name', self.cls.__name__)}"

    @property
    def table(self) -> RawConfig:
        """Its table in a config."""
        return {"name": self.cls, **self.options}

    def source(self, method: str) -> str:
        """Where a method is written."""
        function = inspect.unwrap(getattr(self.cls, method))
        return f"{function.__qualname__} ({function.__code__.co_filename}, line {function.__code__.co_firstlineno})"


@dataclass(frozen=True)
class Check:
    """One question about a component."""

    title: str
    run: Callable[[Subject], str | None]
    """Returns what it measured, if anything, or raises `CheckFailed` or `NotApplicable`."""
    method: str
    """The component's method to look at after a failure."""
    stage: int = 1
    """A failure at one stage skips the later ones, which would only repeat it."""


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    subject: str
    title: str
    verdict: Literal["pass", "fail", "skip"]
    detail: str

    def __str__(self) -> str:
        verdict = "FAIL" if self.verdict == "fail" else self.verdict
        return "\n      ".join([f"{verdict}  {self.title}", *self.detail.splitlines()])


def subjects(
    component: str | Component | type[Component], plugins: Sequence[Any], options: RawConfig, kind: str | None = None
) -> list[Subject]:
    """A class, an object, or every component with a name."""
    plugins = [plugins] if isinstance(plugins, str | Path) else list(plugins)
    registry = Registry(plugins)
    if kind is not None and kind not in registry.kinds:
        raise UserError(f"There is no kind '{kind}'. {suggest(kind, registry.kinds)}")
    if isinstance(component, str):
        # As in a config: `advantage.lam=1` for `lam=1`.
        if len(options) == 1 and (key := next(iter(options))) in registry.kinds and "name" not in options[key]:
            kind, options = key, options[key]
        classes = _named(component, [kind] if kind else list(registry.kinds), registry)
        # Of the components that share a name, the options say which is meant.
        classes = [cls for cls in classes if options.keys() <= cls.model_fields.keys()] or classes
    elif isinstance(component, Component) or (isinstance(component, type) and issubclass(component, Component)):
        options = normalise({component.kind: component}, registry)[component.kind] | options
        classes = [options.pop("name")]
    else:
        raise UserError(f"Give a component's name, class or object to check, not {component!r:.80}.")
    for cls in classes:
        refuse_if_abstract(cls)
    return [Subject(cls, options, plugins) for cls in classes]


def _named(name: str, kinds: list[str], registry: Registry) -> list[Any]:
    names = {kind: {entry.name for entry in registry.entries(kind)} for kind in kinds}
    found = [registry.find(kind, name) for kind in kinds if name in names[kind]]
    if not found:
        hint = suggest(name, set().union(*names.values()))
        what = kinds[0] if len(kinds) == 1 else "component"
        raise UserError("\n".join([f"There is no {what} '{name}'. {hint}", OWN_PLUGIN, *registry.problems]))
    return found


def examine(chosen: Sequence[Subject]) -> Iterator[Finding]:
    """Run the checks, yielding each result as it comes."""
    registry = Registry(chosen[0].plugins)
    plans = [[check for _, check in registry.contributions("alignrl_checks", subject=subject)] for subject in chosen]
    if not any(plans):
        message = f"There are no checks for the {chosen[0].title}. Give a value, advantage, objective or algorithm."
        raise UserError("\n".join([message, *registry.problems]))
    checked = [(subject, plan) for subject, plan in zip(chosen, plans, strict=True) if plan]
    for subject, _ in checked:
        subject.cls.from_table(subject.options)
    for subject, plan in checked:
        failed_stage = None
        for planned in sorted(plan, key=lambda check: check.stage):
            if failed_stage in (None, planned.stage):
                finding = _run(planned, subject)
                failed_stage = planned.stage if finding.verdict == "fail" else failed_stage
                yield finding
            else:
                yield Finding(subject.title, planned.title, "skip", "It waits until the failures above are fixed.")


def _run(planned: Check, subject: Subject) -> Finding:
    try:
        return Finding(subject.title, planned.title, "pass", planned.run(subject) or "")
    except NotApplicable as reason:
        return Finding(subject.title, planned.title, "skip", str(reason))
    except Exception as error:
        what = str(error) if isinstance(error, CheckFailed | UserError | RunError) else f"It raised {describe(error)}."
        return Finding(subject.title, planned.title, "fail", f"{what}\nLook at {subject.source(planned.method)}.")


def print_examination(chosen: Sequence[Subject]) -> bool:
    """Print each result as it comes, and return whether nothing failed."""
    counts, heading = Counter[str](), None
    for finding in examine(chosen):
        if heading != finding.subject:
            heading = finding.subject
            print(printable(f"\n{heading}" if counts else heading))
        counts[finding.verdict] += 1
        print(printable(str(finding)), flush=True)
    print(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped")
    if counts.keys() == {"skip"}:
        print("No check applies, so this says nothing of whether it is right.")
    return not counts["fail"]


def check(
    component: str | Component | type[Component],
    /,
    *,
    kind: str | None = None,
    plugins: Sequence[Any] = (),
    **options: Any,
) -> list[Finding]:
    """Examine a component with these options. Raises `CheckFailed`, so in a test the call alone is enough."""
    __tracebackhide__ = True  # pytest shows the message, not this function
    findings = list(examine(subjects(component, plugins, options, kind)))
    if failures := [f"{finding.subject}\n{finding}" for finding in findings if finding.verdict == "fail"]:
        error = CheckFailed("\n".join(failures))
        error.findings = findings
        raise error
    return findings
