"""What depends on the size of the reward: the price of the KL, and the size of an update."""

from torch import Tensor

from alignrl import Batch, Setup, State
from alignrl_policy_gradient.averaging import moments
from alignrl_policy_gradient.kl import adapted_coefficient
from alignrl_policy_gradient.options import LoopOptions
from alignrl_policy_gradient.spread import Spread


class RewardScale:
    """Every process shows it each batch's returns, and then its advantages."""

    def __init__(self, options: LoopOptions, run: Setup) -> None:
        self.options, self.processes, self.say = options, run.processes, run.say
        self.beta = options.first_beta
        self.measures = options.normalize_loss or options.kl_coef is None
        self.returns, self.advantages = Spread(run.processes), Spread(run.processes)

    def observe_returns(self, batch: Batch, returns: Tensor) -> None:
        """`[N]`, before the KL is charged."""
        if self.measures:
            self.returns.observe(returns, batch.group if self.options.group_size > 1 else None)

    def observe_advantages(self, batch: Batch) -> None:
        if self.measures and not self.options.whiten:
            self.advantages.observe(batch.advantages.sum(1) / batch.lengths)

    @property
    def kl_price(self) -> float:
        """β now. A relative one is measured against the returns or, in the loss, against the advantages."""
        if self.options.kl_coef is not None:
            return self.beta
        if self.options.kl_in == "reward":
            return self.beta * self.returns.deviation
        return self.beta * (1 if self.options.whiten else self.advantages.deviation)

    def steer(self, kl: float | None) -> None:
        if self.options.kl_target is not None and kl is not None:
            self.beta = adapted_coefficient(self.beta, kl, self.options.kl_target, self.options.kl_adapt_rate)

    @property
    def loss_unit(self) -> float:
        """What the policy's loss is divided by."""
        return (self.advantages.deviation or 1) if self.options.normalize_loss else 1

    def batch_weight(self, batch: Batch, returns: Tensor, advantages: Tensor) -> float:
        """What the batch's clipped gradient counts for: 1, unless its returns vary less than its raw advantages.

        Those advantages are then mostly the KL's charge and the value's errors. Whitening and clipping would give
        them a full step, and a policy that has just solved its task would wander off again. So they keep the size
        that they have beside the returns of the first batches.
        """
        if not (self.options.normalize_loss and self.options.whiten and self.returns.deviation):
            return 1.0
        signal, total = (
            moments(values, batch.mask, self.processes)[1] ** 0.5
            for values in (returns[:, None].expand_as(batch.mask), advantages)
        )
        return min(1.0, max(signal / total, total / self.returns.deviation)) if total else 1.0

    @property
    def _configured(self) -> dict[str, float]:
        """The option that β starts from."""
        return {"kl_relative" if self.options.kl_coef is None else "kl_coef": self.options.first_beta}

    def state(self) -> State:
        spreads = {"returns": self.returns.state(), "advantages": self.advantages.state()}
        return {"beta": self.beta, "configured": self._configured} | spreads

    def load_state(self, state: State) -> None:
        """An adapted β goes on, unless the resume has changed the option that it started from."""
        if self.options.kl_target is not None and state["beta"]:
            if "configured" not in state:  # format 1 did not record it
                self.say(
                    f"β goes on from its saved value, {state['beta']:.4g}. In a run stored by an earlier version, "
                    "a change of algorithm.kl_coef applies only with algorithm.kl_target=none."
                )
            if state.get("configured", self._configured) == self._configured:
                self.beta = state["beta"]
        if "returns" in state:  # format 1 measured nothing
            self.returns.load_state(state["returns"])
            self.advantages.load_state(state["advantages"])
