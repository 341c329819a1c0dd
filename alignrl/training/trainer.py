"""Driving an algorithm through its iterations, with logs and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alignrl.config.raw import to_toml
from alignrl.config.relocation import record_origin
from alignrl.interfaces.state import State
from alignrl.report import REPORT, save_report
from alignrl.report.comparison import is_number
from alignrl.run.checkpoints import FORMAT_VERSION
from alignrl.run.folder import Logs
from alignrl.run.provenance import Inputs, library_versions
from alignrl.run.run import Run
from alignrl.run.setup import Setup
from alignrl.run.storage import Storage
from alignrl.system.allocator import release_memory
from alignrl.system.errors import RewardError, RunError, Stopped, UserError, describe
from alignrl.system.files import plain, write_json, write_text
from alignrl.system.stopping import StopRequests
from alignrl.training.display import Display

CHECKPOINT_SECONDS = 300


class Trainer:
    """One stretch of training in a claimed folder, from the start or from the newest checkpoint."""

    def __init__(self, setup: Setup, folder: Path, display: Display, stop: StopRequests) -> None:
        self.setup, self.folder, self.display, self.stop = setup, folder, display, stop
        self.processes, self.settings = setup.processes, setup.settings
        self.inputs, self.storage = Inputs(setup), Storage(setup, folder)
        for reward in setup.rewards:
            vars(reward)["score"] = self.stop.droppable(reward.score)
        self.iteration = self.saved_iteration = 0
        self.converged = self.is_mid_iteration = self.needs_report = self.has_started = False
        self.before: dict[str, Any] | None = None
        self.notes: list[str] = []

    def train(self, *, resume: bool) -> None:
        try:
            self._begin(resume=resume)
            with self.stop.listening(), self._saving_on_failure():
                self.has_started = True
                self._emit("alignrl_run_started")
                self._iterate()
                self._save_result()
            self._write_summary()
            self._report()
            self._emit("alignrl_run_finished")
            if self.processes.is_main:
                self.display.show_summary(self.run.summary, self.folder)
        except RewardError as error:
            raise RewardError(f"{error}\nOnce that is fixed, go on with: alignrl resume {self.folder}") from error
        except Stopped:
            saved = "and saved" if self.saved_iteration == self.iteration else "with no new checkpoint"
            raise KeyboardInterrupt(
                f"Stopped {saved} after iteration {self.iteration}. Go on with: alignrl resume {self.folder}"
            ) from None
        finally:
            if self.needs_report and self.iteration:
                self._report()
            if self.has_started and self.processes.is_main:  # the other processes may be gone, so none is waited for
                self.setup.hooks.alignrl_run_closed(run=self.run)

    def _begin(self, *, resume: bool) -> None:
        saved = self.storage.saved_checkpoint(self.inputs) if resume else None
        self.storage.check_room()
        if saved is None:
            self._open_folder({})
        # On a resume too, since the reward may have been changed, and it must judge both ends of the run alike.
        if self.setup.algorithm.evaluates_start:
            self.setup.say("Evaluating the starting policy.")
            self.before = measure(self.setup)
        if saved is not None:
            if saved.version < FORMAT_VERSION:
                self._migrate(saved.state["components"], saved.version)
            self._restore(saved.state)
            self._open_folder(saved.state["logs"])

    def _migrate(self, states: dict[str, State], version: int) -> None:
        components = self.setup.config.components()
        for key in components:  # its kind may be newer than the checkpoint
            states.setdefault(key, {})
        for component in components.values():
            component.migrate(states, version)

    def _restore(self, state: State) -> None:
        self.iteration = self.saved_iteration = state["iteration"]
        self.converged, self.notes = state["converged"], state.get("notes", [])
        for key, component in self.setup.config.components().items():
            component.load_state(state["components"][key])
        self.setup.say(f"Resuming after iteration {self.iteration}.")
        then, now = ((figures or {}).get("reward", math.nan) for figures in (state["before"], self.before))
        if is_number(then) and is_number(now) and abs(now - then) > 1e-3 * abs(then) + 1e-6:
            self.notes.append(
                f"At the resume after iteration {self.iteration}, the starting policy scored {now:.4g}, where it had "
                f"scored {then:.4g}. If the reward or the task was changed, the earlier metrics are by the old one."
            )
            self.setup.say(self.notes[-1])

    def _open_folder(self, log_sizes: dict[str, int]) -> None:
        def write() -> None:
            self.inputs.record(self.folder)
            write_text(self.folder / "config.toml", to_toml(self.setup.config.tables()))
            record_origin(self.folder)
            self.logs, self.run = Logs(self.folder, log_sizes), Run(self.folder)

        self._on_main(write)
        self.needs_report = True

    def _iterate(self) -> None:
        total, every = self.settings.iterations, self.settings.checkpoint_every
        last_saved = time.monotonic()
        with self.display.progress(self.iteration, total):
            while self.iteration < total and not self.converged:
                self._one_iteration()
                self._stop_if_asked()
                overdue = time.monotonic() - last_saved > CHECKPOINT_SECONDS
                is_due = self.iteration % every == 0 if every else self._on_any_process(overdue)
                if is_due and self.iteration < total and not self.converged:
                    self._checkpoint()
                    last_saved = time.monotonic()
                    self._stop_if_asked()

    def _on_any_process(self, condition: bool) -> bool:
        return any(self.processes.gather(condition))

    def _stop_if_asked(self) -> None:
        if self._on_any_process(self.stop.count > 0):
            raise Stopped

    def _one_iteration(self) -> None:
        number, self.is_mid_iteration = self.iteration + 1, True
        self.setup.reseed("iteration", number, self.processes.rank)
        began = time.perf_counter()
        result = self.setup.algorithm.iterate(number)
        metrics = plain({"iteration": number, "seconds": time.perf_counter() - began} | result.metrics)
        samples = plain([{"iteration": number} | sample for sample in result.samples])

        def log() -> None:
            self.logs.append("metrics.jsonl", [metrics])
            if samples:
                self.logs.append("samples.jsonl", samples)

        self._on_main(log)
        self.iteration, self.converged = number, result.done
        try:
            self.display.show_iteration(metrics)
            self._emit("alignrl_iteration_finished", metrics=metrics, samples=samples)
        except BaseException:
            # A resume repeats an iteration that some hook has missed, unless the user has asked for it to be saved.
            self.is_mid_iteration = not (self.stop.count and self.processes.count == 1)
            raise
        self.is_mid_iteration = False

    def _checkpoint(self) -> None:
        if self.iteration == self.saved_iteration:
            return
        with self.stop.saving():
            state = {
                "iteration": self.iteration,
                "converged": self.converged,
                "before": self.before,
                "notes": self.notes,
                "logs": self.logs.sizes() if self.processes.is_main else {},
            }
            if self.storage.save_checkpoint(state):
                self.saved_iteration = self.iteration

    def _last_checkpoint(self) -> None:
        """Its failure must cost neither the result nor the error that ends the run."""
        try:
            self._checkpoint()
        except RunError as error:
            self.setup.say(str(error))

    @property
    def _provenance(self) -> dict[str, Any]:
        return {"iterations": self.iteration, "inputs": self.inputs.digests}

    def _save_result(self) -> None:
        """The model comes first, since it matters more than its checkpoint and takes a third of the room."""
        release_memory()  # training's spare memory is in pieces too small for a model that evaluation may load
        with self.stop.saving():
            self.storage.export(self._provenance)
            self._last_checkpoint()
        self._stop_if_asked()

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_unchanged = not self.is_mid_iteration or isinstance(error, RewardError | Stopped)
            # Saving takes every process, and only these errors are raised on all.
            if is_unchanged and (self.processes.count == 1 or isinstance(error, UserError | RunError | Stopped)):
                with self.stop.saving():
                    self._last_checkpoint()
                    if self.saved_iteration < self.iteration and not self._on_any_process(self.storage.model.exists()):
                        self.storage.export(self._provenance)
                        self.setup.say(f"The model of iteration {self.iteration} is in {self.storage.model}.")
            raise

    def _write_summary(self) -> None:
        summary = measure(self.setup) | self._provenance
        release_memory()
        if self.before is not None:
            summary["before"] = self.before
        if self.notes:
            summary["notes"] = self.notes
        summary["versions"] = library_versions()
        self._on_main(lambda: write_json(self.folder / "summary.json", summary))

    def _report(self) -> None:
        """A run that stops or fails gets a report too, and no failure here may cost the run."""
        self.needs_report = False
        if self.processes.is_main:
            try:
                save_report([self.run], self.setup.config.registry, self.folder / REPORT)
            except Exception as error:
                self.setup.say(f"Could not write {REPORT}. {describe(error)}")

    def _on_main(self, write: Callable[[], None]) -> None:
        with self.storage.writing():
            if self.processes.is_main:
                write()

    def _emit(self, event: str, **arguments: Any) -> None:
        with self.processes.together():
            if self.processes.is_main:
                getattr(self.setup.config.registry.events, event)(run=self.run, **arguments)


def measure(setup: Setup) -> dict[str, Any]:
    """The current policy's evaluation, with the same random numbers every time."""
    setup.reseed("evaluation", setup.processes.rank)
    result: dict[str, Any] = plain(setup.algorithm.evaluate())
    return result
