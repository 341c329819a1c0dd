"""Driving an algorithm through its iterations, with logs and checkpoints."""

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from alignrl.allocator import release_memory
from alignrl.checkpoints import Checkpoints
from alignrl.display import Display
from alignrl.errors import RewardError, RunError, UserError, describe
from alignrl.files import partial_folder, plain, replacing_folder, write_text
from alignrl.folder import Logs
from alignrl.inputs import compare_inputs, describe_inputs, record_inputs
from alignrl.registry import DISTRIBUTION
from alignrl.report import REPORT, save_report
from alignrl.run import Run
from alignrl.setup import Setup
from alignrl.tables import to_toml

CHECKPOINT_SECONDS = 300
LIBRARIES = (DISTRIBUTION, "torch", "transformers", "gymnasium", "numpy")


class Trainer:
    """One stretch of training in a claimed folder, from the start or from the newest checkpoint."""

    def __init__(self, setup: Setup, folder: Path, display: Display) -> None:
        self.setup, self.folder, self.display = setup, folder, display
        self.processes, self.settings = setup.processes, setup.settings
        self.checkpoints = Checkpoints(folder / "checkpoints")
        self.iteration = self.saved_iteration = 0
        self.converged = self.reported = False
        self.before: dict[str, Any] | None = None

    def train(self, *, resume: bool) -> None:
        inputs = describe_inputs(self.setup)
        log_sizes = self._restore(inputs) if resume else {}
        self._on_main(lambda: self._open_folder(inputs, log_sizes))
        try:
            if self.iteration == 0 and self.setup.algorithm.evaluates_start:
                self.setup.say("Evaluating the starting policy.")
                self.before = measure(self.setup)
            self._emit("alignrl_run_started")
            self._iterate()
            self._finish()
        except RewardError as error:
            self._checkpoint()
            raise RewardError(f"{error}\nOnce that is fixed, go on with: alignrl resume {self.folder}") from error
        finally:
            if self.iteration and not self.reported:
                self._report()

    def _restore(self, inputs: dict[str, Any]) -> dict[str, int]:
        with self.processes.together():
            compare_inputs(inputs, self.checkpoints.folder, self.setup)
            state = self.checkpoints.load(self.setup.say)
        if len(set(self.processes.gather(state and state["iteration"]))) > 1:
            raise UserError(f"The processes see different checkpoints. {self.folder} must be on a shared disk.")
        if state is None and (self.folder / "model").exists():
            raise UserError(f"{self.folder} has no usable checkpoint, and starting again would replace its model.")
        if state is None:
            self.setup.say("There is no checkpoint to resume from, so the run starts again.")
            return {}
        if state["iteration"] > self.settings.iterations:
            raise UserError(f"iterations is the new total, and this run has already done {state['iteration']}.")
        self.iteration = self.saved_iteration = state["iteration"]
        self.converged, self.before = state["converged"], state["before"]
        for key, component in self.setup.config.components().items():
            component.load_state(state["components"][key])
        self.setup.say(f"Resuming after iteration {self.iteration}.")
        return dict(state["logs"])

    def _open_folder(self, inputs: dict[str, Any], log_sizes: dict[str, int]) -> None:
        record_inputs(inputs, self.checkpoints.folder)
        write_text(self.folder / "config.toml", to_toml(self.setup.config.tables()))
        self.logs = Logs(self.folder, log_sizes)
        # A summary marks a finished run, and this one no longer is.
        (self.folder / "summary.json").unlink(missing_ok=True)
        self.run = Run(self.folder)

    def _iterate(self) -> None:
        total, every = self.settings.iterations, self.settings.checkpoint_every
        last_saved = time.monotonic()
        with self.display.progress(self.iteration, total), _stop_requests(self.setup.say) as stop:
            while self.iteration < total and not self.converged:
                self._one_iteration()
                overdue = time.monotonic() - last_saved > CHECKPOINT_SECONDS
                due = self.iteration % every == 0 if every else overdue
                due, stopping = self.processes.sum(torch.tensor([int(due), int(stop.is_set())])).tolist()
                if due or stopping:
                    self._checkpoint()
                    last_saved = time.monotonic()
                if stopping:
                    raise KeyboardInterrupt(f"Stopped and saved. Go on with: alignrl resume {self.folder}")
        self._checkpoint()

    def _one_iteration(self) -> None:
        number = self.iteration + 1
        self.setup.reseed("iteration", number, self.processes.rank)
        began = time.perf_counter()
        result = self.setup.algorithm.iterate(number)
        metrics = plain({"iteration": number, "seconds": time.perf_counter() - began} | result.metrics)
        samples = plain([{"iteration": number} | sample for sample in result.samples])
        self.iteration, self.converged = number, result.done

        def log() -> None:
            self.logs.append("metrics.jsonl", [metrics])
            if samples:
                self.logs.append("samples.jsonl", samples)

        self._on_main(log)
        self.display.show_iteration(metrics)
        self._emit("alignrl_iteration_finished", metrics=metrics, samples=samples)

    def _checkpoint(self) -> None:
        if self.iteration == self.saved_iteration:
            return
        state = {
            "iteration": self.iteration,
            "converged": self.converged,
            "before": self.before,
            "logs": self.logs.sizes() if self.processes.is_main else {},
            "components": {key: component.state() for key, component in self.setup.config.components().items()},
        }
        with self.processes.together():
            self.checkpoints.save(
                self.iteration, state, keep=self.settings.keep_checkpoints, write=self.processes.is_main
            )
        self.saved_iteration = self.iteration

    def _report(self) -> None:
        """A run that stops or fails gets a report too, and no failure here may cost the run."""
        self.reported = True
        if self.processes.is_main:
            try:
                save_report([self.run], self.setup.config.registry, self.folder / REPORT)
            except Exception as error:
                self.setup.say(f"Could not write {REPORT}. {describe(error)}")

    def _finish(self) -> None:
        release_memory()  # training's spare memory is in pieces too small for a model that evaluation may load
        model = self.folder / "model"
        if self.processes.is_main:
            with self._writing(), replacing_folder(model) as partial:
                self.setup.algorithm.export(partial)
        else:
            self.setup.algorithm.export(partial_folder(model))
        summary = measure(self.setup) | {"iterations": self.iteration}
        if self.before is not None:
            summary["before"] = self.before
        summary["versions"] = {library: version(library) for library in LIBRARIES} | {"torch": str(torch.__version__)}
        self._on_main(lambda: write_text(self.folder / "summary.json", json.dumps(summary, indent=2) + "\n"))
        self._report()
        self._emit("alignrl_run_finished")
        self.display.show_summary(summary, self.folder)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot write in {self.folder}: {error}. The run resumes once that is fixed.") from error

    def _on_main(self, write: Callable[[], None]) -> None:
        with self.processes.together(), self._writing():
            if self.processes.is_main:
                write()

    def _emit(self, event: str, **arguments: Any) -> None:
        if self.processes.is_main:
            getattr(self.setup.config.registry.events, event)(run=self.run, **arguments)


def measure(setup: Setup) -> dict[str, Any]:
    """The current policy's evaluation, with the same random numbers every time."""
    setup.reseed("evaluation", setup.processes.rank)
    result: dict[str, Any] = plain(setup.algorithm.evaluate())
    return result


@contextmanager
def _stop_requests(say: Callable[[str], None]) -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a request to stop after this iteration. A second one stops at once."""
    stop = threading.Event()

    def request(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt("Stopped. `alignrl resume` goes on from the last checkpoint.")
        stop.set()
        say("Stopping after this iteration. Press Ctrl-C again to stop at once.")

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
