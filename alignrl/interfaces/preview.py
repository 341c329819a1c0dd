"""What is known of a run before it trains."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Problem:
    """Something in a run's set-up that its user should know of."""

    name: str
    """A few words that identify it."""
    text: str
    """What was seen, and what to do about it."""
    options: tuple[str, ...] = ()
    """The options to change, the likeliest first."""
    fatal: bool = False
    """True if the run is not worth starting as it is."""


@dataclass
class Preview:
    """What `alignrl.preview` found. The task and then the algorithm add to it."""

    figures: dict[str, Any] = field(default_factory=dict)
    """The first iteration's metrics, and what the components add."""
    sections: dict[str, list[str]] = field(default_factory=dict)
    """Lines of plain text to show, by their heading."""
    problems: dict[str, Problem] = field(default_factory=dict)
    """By their names."""
    seconds: float | None = None
    """How long the whole run should take."""
    evaluation_seconds: float | None = None
    """How long one evaluation should take. If unset, one is timed, provided that the run `evaluates_start`."""
    memory_parts: dict[str, float] = field(default_factory=dict)
    """The task's own estimate of the bytes that a process needs, by what takes them."""
    memory: int | None = None
    """The most bytes that this process has held on the run's device."""
    disk: int | None = None
    """The bytes that the run's folder should hold in the end."""

    def add(self, problem: Problem) -> None:
        """It takes the place of any problem with the same name."""
        self.problems[problem.name] = problem

    def show(self, heading: str, *lines: str) -> None:
        self.sections.setdefault(heading, []).extend(lines)

    @property
    def verdict(self) -> Literal["ready", "doubtful", "broken"]:
        if any(problem.fatal for problem in self.problems.values()):
            return "broken"
        return "doubtful" if self.problems else "ready"

    @property
    def worst_first(self) -> list[Problem]:
        return sorted(self.problems.values(), key=lambda problem: not problem.fatal)

    @property
    def options(self) -> list[str]:
        """The options to change."""
        return list(dict.fromkeys(option for problem in self.worst_first for option in problem.options))
