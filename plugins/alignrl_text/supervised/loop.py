"""The one supervised loop. An iteration is one optimizer step on a batch of rows."""

import math
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from alignrl import Algorithm, Component, Iteration, Metrics, Need, Optimizer, OptimizerOptions, Setup, State, UserError
from alignrl_text.chat import plain_text
from alignrl_text.data import Row
from alignrl_text.data.splits import row_hashes
from alignrl_text.model.sharding import evened
from alignrl_text.prompts import shuffled_stream
from alignrl_text.supervised.examples import Encoder, Example, Fitter, pieces_of
from alignrl_text.task import TextTask

FEW_ITERATIONS = 100
MOST_DEFAULT_EPOCHS = 3
LEFT_OUT = {
    "too_long": "are too long",
    "identical": "are identical pairs",
    "false_label": "have the label false",
    "zero_weight": "have only replies with a weight of 0",
}
Figures = dict[str, NDArray[np.float64]]


class Supervised(OptimizerOptions, Algorithm):
    """A stage gives each example's figures, `loss` among them. The loop splits, averages and steps."""

    needs = {Need.TEXT}
    parallel = True
    headline_metrics = ("loss", "accuracy")
    evaluates_start = True
    parts: ClassVar[tuple[str, ...]]
    """The columns that hold a row's sides."""
    lora_learning_rate: ClassVar[float]
    """The default where an adapter is trained."""

    batch_size: PositiveInt = 16
    """Rows per iteration, over all processes."""
    epochs: PositiveFloat | None = None
    """Passes over the data, unless `iterations` is set. When unset, 1; on small data up to 3, for 100 iterations."""
    max_tokens: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its completion; see `task.long_prompts`. When unset, the model's context."""

    @abstractmethod
    def prepare(self) -> Iterable[nn.Parameter]:
        """Call `read`, load the model, and return its parameters."""

    @abstractmethod
    def micro_batches(self, examples: Sequence[Example]) -> list[list[int]]:
        """Indices of examples, in parts that each fit in memory."""

    @abstractmethod
    def figures(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """`[N]` figures of one micro-batch. A figure's mean is its sum over the sum of `units`."""

    def units(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def in_fp32(self) -> AbstractContextManager[None]:
        """A context in which `figures` are those of the exported model, whatever training computes in."""
        return nullcontext()

    def derived(self, means: Metrics, figures: Figures) -> Metrics:
        """Further figures for an evaluation, from those of `held_out`."""
        return {}

    def shaped(self, row: Row) -> Row:
        """The row as this stage trains on it."""
        return row

    def is_wanted(self, row: Row) -> bool:
        """False for a row whose label says that this stage must not learn from it."""
        return True

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        adapted = getattr(chosen["task"], "trains_adapter", False)
        return {"algorithm": {"learning_rate": self.lora_learning_rate}} if adapted else {}

    def verify(self, chosen: Mapping[str, Component]) -> None:
        if not isinstance(chosen["task"], TextTask):
            raise UserError(f"The algorithm '{self.name}' needs task.name=text.")

    def setup(self, run: Setup) -> None:
        super().setup(run)
        assert isinstance(run.task, TextTask)
        self.task, split = run.task, run.task.split
        train = [*filter(self.is_wanted, split.train)]
        held_out = [*filter(self.is_wanted, split.held_out)] if split.holds_out else []
        self.training_rows, self.counts = len(train), Counter[str]()
        if unwanted := len(split.train) + len(split.held_out) * split.holds_out - len(train) - len(held_out):
            run.say(f"Left out {unwanted} rows whose label is false.")
            self.counts.update(false_label=unwanted)
        rows = {"task.data": train + held_out}
        if self.task.eval_data is not None:
            rows = {"task.data": train, "task.eval_data": held_out}
        self.rows = {key: self._checked(rows[key], key) for key in rows}
        self.optimizer = Optimizer(self, [(self.prepare(), None)], run)
        self.stream, self.steps = shuffled_stream(self.examples, run), 0
        self.rows_per_step = min(self.batch_size, len(self.examples))
        self._plan()

    def _checked(self, rows: list[Row], key: str) -> list[Row]:
        rows = [self.shaped(row) for row in rows]
        if lacking := [row for row in rows if any(part not in row for part in self.parts)]:
            wanted = " and ".join(f"`{part}`" for part in self.parts)
            example = " ".join(f"task.columns.{part}=NAME" for part in self.parts)
            raise UserError(
                f"The algorithm '{self.name}' needs {wanted}, which {len(lacking)} of the {len(rows)} rows in {key} "
                f"lack. The first has {', '.join(lacking[0]):.200}, and starts "
                f"{plain_text(lacking[0]['prompt'])!r:.60}. If they are there under other names, set {example}."
            )
        return rows

    def read(self, encoder: Encoder, context: int) -> None:
        """Turn the rows into `examples` and `held_out`."""
        task, limit, reason = self.task, context, "the model's context"
        if self.max_tokens is not None and self.max_tokens < limit:
            limit, reason = self.max_tokens, "algorithm.max_tokens"
        fitter = Fitter(encoder, self.parts, limit, reason, task.max_prompt_tokens, task.long_prompts, self.run.say)
        fitted = [pair for key, rows in self.rows.items() for pair in zip(rows, fitter.fit(rows, key), strict=True)]
        trained = self.training_rows
        held_out = [(row, example) for row, example in fitted[trained if task.split.holds_out else 0 :] if example]
        self.examples = [example for _, example in fitted[:trained] if example]
        self.held_out = [example for _, example in held_out]
        self.held_out_prompts = row_hashes([row for row, _ in held_out])[1].tolist()
        self.counts.update(fitter.counts)
        if not self.examples or not held_out:
            causes = ", and ".join(f"{self.counts[name]} {why}" for name, why in LEFT_OUT.items() if self.counts[name])
            raise UserError(f"No row is left to {'evaluate' if self.examples else 'train'} on: {causes}.")

    def _plan(self) -> None:
        settings, per_epoch = self.run.settings, len(self.examples) / self.rows_per_step
        if "iterations" not in settings.model_fields_set:
            epochs = self.epochs or min(math.ceil(FEW_ITERATIONS / per_epoch), MOST_DEFAULT_EPOCHS)
            settings.iterations = max(1, math.ceil(round(epochs * per_epoch, 6)))
        epochs = settings.iterations / per_epoch
        self.run.say(
            f"{len(self.examples)} training rows. {settings.iterations} iterations of {self.rows_per_step} rows "
            f"make {epochs:.3g} epochs."
        )
        if self.epochs is not None and abs(epochs - self.epochs) * per_epoch >= 1:
            self.run.say(f"algorithm.epochs ({self.epochs:g}) has no effect, since iterations is set.")

    def _measure(self, examples: Sequence[Example], *, learn: bool) -> tuple[Metrics, Figures]:
        """The figures' means, and each example's own, over all processes. `learn` leaves the mean loss's gradient."""
        processes, units = self.run.processes, self.units(examples)
        share = processes.share(len(examples))
        mine = examples[share.start : share.stop]
        parts = [[share[at] for at in part] for part in self.micro_batches(mine)] if mine else []
        found = []
        with torch.set_grad_enabled(learn):
            for rows in evened(parts, self.run):
                part = self.figures([examples[row] for row in rows or [0]])
                if learn:
                    (part["loss"].sum() * (bool(rows) / units)).backward()
                if rows:
                    found.append((rows, {name: figure.tolist() for name, figure in part.items()}))
        figures: Figures = defaultdict(lambda: np.zeros(len(examples)))
        for rows, numbers in chain.from_iterable(processes.gather(found)):
            for name, values in numbers.items():
                figures[name][rows] = values
        return {name: float(values.sum()) / units for name, values in figures.items()}, figures

    def iterate(self, iteration: int) -> Iteration:
        learning_rate = self.optimizer.schedule(iteration, self.run.settings.iterations)
        batch = self.stream(iteration, self.rows_per_step)
        means, _ = self._measure(batch, learn=True)
        norm = self.optimizer.step(means["loss"])
        self.steps += sum(piece.trained_tokens for piece in pieces_of(batch))
        epoch = iteration * self.rows_per_step / len(self.examples)
        return Iteration(
            {**means, "epoch": epoch, "steps": self.steps, "grad_norm": norm, "learning_rate": learning_rate}
        )

    def evaluate(self) -> Metrics:
        with self.in_fp32():
            means, figures = self._measure(self.held_out, learn=False)
        means |= self.derived(means, figures)
        rows = {"trained": len(self.examples), "evaluated": len(self.held_out), **self.counts}
        return {**means, "evaluated_on": self.task.split.description.replace("prompts", "rows"), "rows": rows}

    def state(self) -> State:
        return {"optimizer": self.optimizer.state(), "steps": self.steps}

    def load_state(self, state: State) -> None:
        self.optimizer.load_state(state["optimizer"])
        self.steps = state["steps"]
