"""Driving an algorithm through its iterations, with logs and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alignrl.config.raw import to_toml
from alignrl.config.relocation import record_origin
from alignrl.report import REPORT, save_report
from alignrl.report.comparison import is_number
from alignrl.run.checkpoints import Checkpoint
from alignrl.run.folder import Logs
from alignrl.run.provenance import Inputs, library_versions
from alignrl.run.run import Run
from alignrl.run.setup import Setup
from alignrl.run.storage import Storage, restore
from alignrl.system.allocator import release_memory
from alignrl.system.errors import RewardError, RunError, Stopped, UserError, describe
from alignrl.system.files import plain, write_json, write_text
from alignrl.system.stopping import StopRequests
from alignrl.training.best import BestModel
from alignrl.training.changes import Change, described
from alignrl.training.display import Display
from alignrl.training.validation import Validator, seeded

CHECKPOINT_SECONDS = 300


class Trainer:
    """One stretch of training in a claimed folder, from the start or from the newest checkpoint."""

    def __init__(
        self, setup: Setup, folder: Path, display: Display, stop: StopRequests, changes: Sequence[Change] = ()
    ) -> None:
        self.setup, self.folder, self.display, self.stop = setup, folder, display, stop
        self.processes, self.settings = setup.processes, setup.settings
        self.inputs, self.storage = Inputs(setup), Storage(setup, folder)
        self.validator, self.best, self.changes = Validator(setup), BestModel(self.storage), changes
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
            if not self._stays_extendable:
                self.storage.drop_checkpoints()
            self._report()
            self._emit("alignrl_run_finished")
            if self.processes.is_main:
                self.display.show_summary(self.run.summary, self.folder)
        except RewardError as error:
            raise RewardError(f"{error}\nOnce that is fixed, go on with: alignrl resume {self.folder}") from error
        except Stopped:
            if not self.settings.keep_checkpoints:
                raise KeyboardInterrupt(f"Stopped after iteration {self.iteration}. Checkpoints are off.") from None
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
        saved = self.storage.saved_checkpoint(self.inputs, has_changes=bool(self.changes)) if resume else None
        self.storage.check_room()
        if saved is None:
            self._open_folder({})
        # On a resume too, since the reward may have been changed, and it must judge both ends of the run alike.
        if self.setup.algorithm.evaluates_start:
            self.setup.say("Evaluating the starting policy.")
            self.before = measure(self.setup)
        if saved is not None:
            self._resume_from(saved)
        self.best.checkpointed(self.validator.standing.best)
        self.validator.plan()

    def _resume_from(self, saved: Checkpoint) -> None:
        state = saved.state
        self.iteration = self.saved_iteration = state["iteration"]
        self.converged, self.notes = state["converged"], state.get("notes", [])
        restore(self.setup, saved)
        if "validation" in state:
            self.validator.load_state(state["validation"])
        self.setup.say(f"Resuming after iteration {self.iteration}.")
        then, now = ((figures or {}).get("reward", math.nan) for figures in (state["before"], self.before))
        if has_moved := is_number(then) and is_number(now) and abs(now - then) > 1e-3 * abs(then) + 1e-6:
            self.notes.append(
                f"At the resume after iteration {self.iteration}, the starting policy scored {now:.4g}, where it had "
                f"scored {then:.4g}. If the reward or the task was changed, the earlier metrics are by the old one."
            )
            self.setup.say(self.notes[-1])
        if has_moved or self.changes:
            self._judge_best_again(saved)
        self._open_folder(state["logs"])

    def _judge_best_again(self, saved: Checkpoint) -> None:
        """Later models must be compared with it by the reward or the loss as that is now."""
        standing = self.validator.standing
        if standing.best is not None and (standing.best == self.iteration or self.best.load(standing.best)):
            standing.merit = self.setup.algorithm.merit(self.validator.validate())
            restore(self.setup, saved)

    def _open_folder(self, log_sizes: dict[str, int]) -> None:
        def write() -> None:
            self.inputs.record(self.folder)
            write_text(self.folder / "config.toml", to_toml(self.setup.config.tables()))
            record_origin(self.folder)
            self.logs, self.run = Logs(self.folder, log_sizes), Run(self.folder)
            for change in self.changes:
                line = {"iteration": self.iteration} | change._asdict()
                self.logs.append("changes.jsonl", [line])
                self.setup.say(described(line))

        self._on_main(write)
        self.needs_report = True

    def _iterate(self) -> None:
        total, every = self.settings.iterations, self.settings.checkpoint_every
        last_saved = time.monotonic()
        with self.display.progress(self.iteration, total):
            self._validate_if_due()  # the run may have been stopped during it
            while not self._is_over:
                if self.validator.standing.best == self.iteration:  # saved only now, as the last model needs no copy
                    self.best.save(self.iteration)
                self._one_iteration()
                self._stop_if_asked()
                self._validate_if_due()
                overdue = time.monotonic() - last_saved > CHECKPOINT_SECONDS
                is_due = self.iteration % every == 0 if every else self._on_any_process(overdue)
                if is_due and not self._is_over:
                    self._checkpoint()
                    last_saved = time.monotonic()
                    self._stop_if_asked()
        if self._has_stopped_early:
            self.setup.say(
                f"Stopping early: the last {self.validator.standing.without_gain} validations showed no gain. "
                "A resume with patience=none, or with a larger patience, goes on."
            )

    @property
    def _is_complete(self) -> bool:
        return self.iteration >= self.settings.iterations or self.converged

    @property
    def _has_stopped_early(self) -> bool:
        return self.validator.is_out_of_patience and not self._is_complete

    @property
    def _is_over(self) -> bool:
        return self._is_complete or self._has_stopped_early

    @property
    def _stays_extendable(self) -> bool:
        return self.settings.keep_checkpoints > 0 and not self.settings.drop_checkpoints

    def _validate_if_due(self) -> None:
        if not self.validator.is_due(self.iteration, is_last=self._is_over):
            return
        line, standing = {"iteration": self.iteration} | self.validator.validate(), self.validator.standing
        with self.stop.saving():
            self._on_main(lambda: self.logs.append("validation.jsonl", [line]))
            standing.record(self.iteration, self.setup.algorithm.merit(line))
        self.display.show_validation(line, is_best=standing.best == self.iteration)
        self._emit("alignrl_validation_finished", metrics=line)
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
        if self.iteration == self.saved_iteration or not self.settings.keep_checkpoints:
            return
        with self.stop.saving():
            state = {
                "iteration": self.iteration,
                "converged": self.converged,
                "before": self.before,
                "notes": self.notes,
                "validation": self.validator.state(),
                "logs": self.logs.sizes() if self.processes.is_main else {},
            }
            if self.storage.save_checkpoint(state):
                self.saved_iteration = self.iteration
                self.best.checkpointed(self.validator.standing.best)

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
            if self._stays_extendable:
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
        if best := self.best.finish(self.validator.standing.best, summary):
            summary["best"] = best
        release_memory()
        if self._has_stopped_early:
            summary["stopped_early"] = True
        if self.before is not None:
            summary["before"] = self.before
        if notes := [*self.notes, *map(described, self.run.changes if self.processes.is_main else [])]:
            summary["notes"] = notes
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
    return seeded(setup, setup.algorithm.evaluate)
