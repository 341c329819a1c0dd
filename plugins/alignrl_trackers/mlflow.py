"""The tracker `mlflow`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock
from pydantic import field_validator

from alignrl_trackers.records import Record, flattened
from alignrl_trackers.tracker import Outcome, Tracker

SQLITE = "sqlite:///"
STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


class MLflow(Tracker):
    """Log to an MLflow server or to a local MLflow database. It needs the `mlflow` extra."""

    name = "mlflow"
    client = "mlflow"

    uri: str | None = None
    """A server's URL, or `sqlite:///FILE`. When unset, `MLFLOW_TRACKING_URI`, or else `mlflow.db` in this folder."""
    experiment: str = "alignrl"
    """The experiment that a new run joins. It is created if it does not exist."""
    tags: dict[str, str] = {}
    """Labels for the run, as in `{team = "search"}`."""

    @field_validator("uri")
    @classmethod
    def _absolute(cls, uri: str | None) -> str | None:
        """A resume from another folder must find the same database."""
        return f"{SQLITE}{Path(uri.removeprefix(SQLITE)).absolute()}" if uri and uri.startswith(SQLITE) else uri

    def open(self, folder: Path, config: dict[str, Any]) -> Mapping[str, float]:
        import mlflow
        from mlflow.entities import Param, RunTag

        uri = self.uri or mlflow.get_tracking_uri()
        if not self.uri and not mlflow.is_tracking_uri_set():
            uri = self.remembered.get("default_uri", uri)
            self.remember(default_uri=uri)
        # Runs that start side by side would each create the database's tables.
        with FileLock(f"{unquote(uri.removeprefix(SQLITE))}.lock") if uri.startswith(SQLITE) else nullcontext():
            self._client = mlflow.MlflowClient(uri)
            run = self._earlier_run() or self._client.create_run(self._experiment_id())
        self.remember(id=run.info.run_id)
        self._client.update_run(run.info.run_id, status="RUNNING", name=self.run_name or folder.name)

        several = {kind: tables for kind, tables in config.items() if isinstance(tables, list) and kind != "plugins"}
        config = config | {kind: dict(enumerate(tables)) for kind, tables in several.items()}
        options = {_legal(name): str(value) for name, value in flattened(config, ".")}
        # A parameter cannot be overwritten, so what a resume has changed becomes a tag.
        first, tags = run.data.params, dict(self.tags)
        for name, value in options.items():
            if first.get(name, value) != value or f"resumed.{name}" in run.data.tags:
                tags[f"resumed.{name}"] = value
        self._client.log_batch(
            run.info.run_id,
            params=[Param(name, value) for name, value in options.items() if name not in first],
            tags=[RunTag(name, value) for name, value in tags.items()],
            synchronous=True,
        )
        held: dict[str, float] = run.data.metrics
        return held

    def _earlier_run(self) -> Any:
        """None if this store does not have it, or no longer does."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(self.remembered["id"]) if "id" in self.remembered else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> Any:
        from mlflow.exceptions import MlflowException

        if found := self._client.get_experiment_by_name(self.experiment):
            return found.experiment_id
        try:
            return self._client.create_experiment(self.experiment)
        except MlflowException:
            if found := self._client.get_experiment_by_name(self.experiment):  # another run was quicker
                return found.experiment_id
            raise

    def send(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        # The counter goes last, so a record counts as held only once it is whole. MLflow drops an exact repeat.
        metrics = [
            Metric(_legal(name), float(record.values[name]), int(record.time * 1000), record.iteration)
            for record in records
            for name in sorted(record.values, key=record.counter.__eq__)
        ]
        self._client.log_batch(self.remembered["id"], metrics, synchronous=True)

    def finish(self, outcome: Outcome) -> None:
        self._client.set_terminated(self.remembered["id"], STATUSES[outcome])


def _legal(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `pass@4`, or one that is not a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
