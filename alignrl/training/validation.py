"""Validating a run as it trains: when to, which model is the best, and whether to stop early."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass

from alignrl.interfaces.component import Metrics
from alignrl.interfaces.state import State
from alignrl.report.comparison import is_number
from alignrl.run.setup import Setup
from alignrl.system.files import plain

MOST_ADDED_WORK = 0.1
FEWEST_VALIDATIONS, MOST_VALIDATIONS = 2, 20
VALIDATIONS_PER_PATIENCE = 4


def seeded[T](setup: Setup, evaluate: Callable[[], T]) -> T:
    """An evaluation's result in JSON's terms, with the same random numbers every time."""
    setup.reseed("evaluation", setup.processes.rank)
    result: T = plain(evaluate())
    return result


def automatic_interval(iterations: int, cost: float | None, patience: int | None = None) -> int:
    """Iterations between validations, or 0 for none. `cost` is one validation's work, in iterations."""
    # Strictly under the limit, and with one evaluation to spare for the best model.
    affordable = 0 if cost is None else math.ceil(MOST_ADDED_WORK * iterations / max(cost, 1e-9)) - 2
    count = min(affordable, MOST_VALIDATIONS)
    if patience is not None:  # it asks for validation, whatever that costs
        count = max(count, VALIDATIONS_PER_PATIENCE * patience)
    return math.ceil(iterations / count) if count >= FEWEST_VALIDATIONS else 0


@dataclass
class Standing:
    """What the validations so far have found."""

    latest: int = 0
    """The iteration that was validated last."""
    best: int | None = None
    """The iteration with the highest merit. Of several that tie, it is the latest."""
    merit: float | None = None
    without_gain: int = 0
    """How many validations in a row have not raised `merit`."""

    def record(self, iteration: int, merit: float | None) -> None:
        self.latest = iteration
        if merit is not None and (self.merit is None or merit > self.merit):
            self.merit, self.without_gain = merit, 0
        elif self.merit is not None:
            self.without_gain += 1
        if merit is not None and merit == self.merit:
            self.best = iteration


class Validator:
    """Every process makes each call, and reaches the same decisions."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.settings, self.standing = setup, setup.settings, Standing()
        self.every = 0

    def plan(self) -> None:
        """Settle how often to validate. A run that chose an interval by itself keeps it when it is resumed."""
        settings, say = self.settings, self.setup.say
        if settings.eval_every != "auto":
            self.every = settings.eval_every or 0
        elif not self.every:
            cost = self.setup.algorithm.validation_cost()
            self.every = automatic_interval(settings.iterations, cost, settings.patience)
            if cost is not None and not self.every:
                say("Validation is off, since it could add over a tenth to this run's work. eval_every=N turns it on.")
        if self.every:
            say(f"Validating every {self.every} iterations." if self.every > 1 else "Validating every iteration.")

    def is_due(self, iteration: int, *, is_last: bool) -> bool:
        """The last model is always validated, since the best one must be compared with it."""
        return bool(self.every) and iteration > self.standing.latest and (is_last or iteration % self.every == 0)

    @property
    def is_out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.standing.without_gain >= self.settings.patience

    def validate(self) -> Metrics:
        """The current policy's figures. All validations draw the same random numbers, which nothing else draws."""
        setup = self.setup
        remembered = [(reward, copy.deepcopy(reward.state())) for reward in setup.rewards]
        try:
            with setup.apart("validation"), setup.task.validating() as source:
                result = seeded(setup, setup.algorithm.validation_metrics)
        finally:
            for reward, state in remembered:  # a reward may learn from what it scores, as a running mean does
                if state:
                    reward.load_state(state)
        if source == "training":
            setup.say("Nothing is held out, so validation uses training prompts.", once="validation's source")
        figures = {name: value for name, value in result.items() if value is None or is_number(value)}
        figures = {"reward": None, "kl": None} | figures if "reward" in figures else figures
        line: Metrics = setup.processes.gather(figures | {"source": source})[0]
        return line

    def state(self) -> State:
        return {"every": self.every, "standing": asdict(self.standing)}

    def load_state(self, state: State) -> None:
        self.every, self.standing = state["every"], Standing(**state["standing"])
