"""A run's folder, as its user reads it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from alignrl.config.raw import RawConfig, component_class, normalise, read_file
from alignrl.config.registry import Registry
from alignrl.system.errors import UserError
from alignrl.system.files import count_lines, read_json, read_lines
from alignrl.system.modes import default_modes


class Run:
    """The files of one run. `objects` are any components that `config.toml` could not hold."""

    def __init__(self, path: str | Path, *, plugins: Sequence[Any] = (), **objects: Any) -> None:
        self.path = Path(path).expanduser().absolute()
        self._plugins, self._objects = plugins, objects
        if not (self.path / "config.toml").is_file():
            raise UserError(f"{path} is not a run's folder: {_why_no_run(self.path)}.")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def config(self) -> RawConfig:
        """Every resolved option."""
        return read_file(self.path / "config.toml")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each iteration."""
        return read_lines(self.path / "metrics.jsonl")

    @property
    def validation(self) -> list[dict[str, Any]]:
        """A dict for each validation. It is empty if the run made none."""
        return read_lines(self.path / "validation.jsonl")

    @property
    def samples(self) -> list[dict[str, Any]]:
        return read_lines(self.path / "samples.jsonl")

    @property
    def finished(self) -> bool:
        """Whether it has a summary, and has not trained on since."""
        summary, logged = read_json(self.path / "summary.json"), count_lines(self.path / "metrics.jsonl")
        return bool(summary) and summary.get("iterations", logged) >= logged

    @property
    def summary(self) -> dict[str, Any]:
        """The evaluation from when the run last finished, which was after its `iterations`."""
        return read_json(self._result("summary.json"))

    @property
    def model_folder(self) -> Path:
        return self._result("model")

    @cached_property
    @default_modes()
    def policy(self) -> Any:
        """The trained policy, loaded from `model/`."""
        tables, objects = self.config, normalise(self._objects)
        registry = Registry([*tables.get("plugins", []), *self._plugins])
        task, algorithm = (
            component_class(kind, tables.get(kind, {}) | objects.get(kind, {}), registry)
            for kind in ("task", "algorithm")
        )
        return algorithm.load_policy(self.model_folder, task)

    def _result(self, name: str) -> Path:
        if not (self.path / name).exists():
            raise UserError(f"The run in {self.path} has no {name} yet. Finish it with: alignrl resume {self.path}")
        return self.path / name


def _why_no_run(path: Path) -> str:
    if not path.exists():
        return "there is no such folder"
    nearby = [*path.parent.glob("config.toml"), *sorted(path.glob("*/config.toml"))]
    return "it has no config.toml" + (f". The run {nearby[-1].parent} has one" if nearby else "")
