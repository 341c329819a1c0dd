"""Calling a value, an advantage or an objective as the loop would, on batches made up for the purpose."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from alignrl import (
    Advantage,
    Batch,
    BatchField,
    CheckFailed,
    Component,
    Current,
    Need,
    Objective,
    Scores,
    Setup,
    Subject,
    Value,
)
from alignrl_checks.episodes import LISTABLE, every_episode
from alignrl_checks.hosts import hosted
from alignrl_policy_gradient import LinearValue, check_shape, predict_values, value_features, with_diagnostics

LENGTHS = [5, 1, 3, 6, 2, 6, 4, 3, 5]
# Groups of unequal size, whose rows are not neighbours. One has lost all but a single sample.
GROUPS = [7, 2, 7, 2, 11, 7, 2, 30, 11]
TERMINATED = [True, True, False, False, True, True, False, True, False]
HUGE = 1e6
OPTIONAL_FIELDS = {
    Need.CRITIC: ("values", "bootstrap", "targets"),
    Need.REFERENCE: ("ref_logprobs", "kl"),
    Need.ENTROPY: ("entropy",),
}

Results = dict[str, Tensor]
"""`[N, T]` tensors, each under what a message calls it."""


def made_up_batch() -> Batch:
    """Every field that a component could ask for. `new_logprobs` are those of a policy that has since moved."""
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]

    def noise() -> Tensor:
        return torch.where(mask, torch.randn(mask.shape, generator=generator), 0)

    terminated, rewards, logprobs = torch.tensor(TERMINATED), noise(), -noise().abs() - mask.float()
    kl = 0.2 * noise()
    return Batch(
        mask=mask,
        gamma=0.9,
        declared=[BatchField("new_logprobs")],
        group=torch.tensor(GROUPS),
        terminated=terminated,
        observations=(noise() > 0).long(),
        actions=(noise() > 0).long(),
        scores=rewards.clone(),
        rewards=rewards,
        values=noise(),
        bootstrap=torch.where(terminated, 0, noise()[:, 0]),
        targets=noise(),
        advantages=noise(),
        entropy=noise().abs(),
        logprobs=logprobs,
        new_logprobs=logprobs + 0.3 * noise(),
        ref_logprobs=logprobs - kl,
        kl=kl,
    )


def as_declared(batch: Batch, component: Component) -> Batch:
    """A copy with only the fields that the loop is sure to have computed for this component."""
    needs = component.needed()
    absent = {"new_logprobs"} | {name for need, names in OPTIONAL_FIELDS.items() if need not in needs for name in names}
    if component.kind == "advantage":
        absent |= {"advantages", "targets"}
        if not needs & {Need.OLD_LOGPROBS, *OPTIONAL_FIELDS}:
            absent.add("logprobs")
    fields = batch.tensors().items()
    return batch.replace(**{name: None if name in absent else field.detach().clone() for name, field in fields})


def differ(first: Results, second: Results, mask: Tensor) -> str | None:
    """In words, the first real step at which two results are not the same."""
    for name in first:
        one, other = (result[name][:, : mask.shape[1]].double() for result in (first, second))
        for row, step in (~torch.isclose(one, other, rtol=1e-4, atol=1e-5, equal_nan=True) & mask).nonzero().tolist():
            return f"{name} at row {row}, step {step} went from {one[row, step]:.4g} to {other[row, step]:.4g}"
    return None


class Probe(ABC):
    """A component as a function of a batch. Every call starts from the same state and the same random numbers."""

    batch: Batch

    def __init__(self, run: Setup, component: Component) -> None:
        self.run, self.component, self.needs = run, component, component.needed()
        self.batch = made_up_batch()
        self._state = copy.deepcopy(component.state())

    def __call__(self, batch: Batch) -> Results:
        self.component.load_state(copy.deepcopy(self._state))
        self.run.reseed("probe")
        given = as_declared(batch, self.component)
        results = self.results(batch, given)
        self.edited = [
            name
            for name, field in batch.tensors().items()
            if name in given and not torch.equal(field, given.tensor(name))
        ]
        return {name: result.detach() for name, result in results.items()}

    @abstractmethod
    def results(self, batch: Batch, given: Batch) -> Results:
        """`given` is the part of `batch` that the component may see."""

    def per_step(self, returned: Any, batch: Batch) -> Tensor:
        result, _ = with_diagnostics(returned)
        check_shape(result, batch, "It")
        if not result.is_floating_point():
            raise CheckFailed(f"It returned {result.dtype}, and must return floating-point numbers.")
        return result

    def extremes(self) -> Iterator[tuple[str, Batch]]:
        batch = self.batch

        def every(value: Tensor | float) -> Batch:
            numbers = batch.masked(torch.ones_like(batch.scores) * value)
            return batch.replace(**dict.fromkeys(("scores", "rewards", "values", "targets", "advantages"), numbers))

        yield "an ordinary batch, in which one group has a single row and one row a single step", batch
        yield "rewards, values and advantages that are all zero", every(0)
        yield "the same reward for every episode", every(0.1 * batch.last_step)
        yield "rewards, values and advantages of around a million", every(HUGE * batch.scores)
        yield "a batch of one row", batch[:1]
        yield "γ = 0", batch.replace(gamma=0.0)
        yield "γ = 1", batch.replace(gamma=1.0)
        if self.run.task.independent_steps:
            long = {
                name: field.repeat(1, 200) if field.ndim == 2 else field
                for name, field in batch[batch.mask.all(1)].tensors().items()
            }
            yield f"episodes of {long['mask'].shape[1]} steps", batch.replace(**long)


class AdvantageProbe(Probe):
    component: Advantage

    @torch.no_grad()
    def results(self, batch: Batch, given: Batch) -> Results:
        advantages = self.per_step(self.component.estimate(given), given)
        if Need.CRITIC not in self.needs:
            return {"the advantage": advantages}
        targets = self.per_step(self.component.targets(given, advantages), given)
        return {"the advantage": advantages, "the critic's target": targets}


class ObjectiveProbe(Probe):
    component: Objective

    def results(self, batch: Batch, given: Batch) -> Results:
        logprobs = batch.tensor("new_logprobs").clone().requires_grad_()
        losses = self.losses(given, logprobs, batch.entropy)
        if not losses.requires_grad:
            raise CheckFailed(
                "The loss has no gradient, so the policy cannot move. It must use policy.logprobs, policy.log_ratio "
                "or policy.ratio without detaching them. batch.logprobs is the old policy's, and has none."
            )
        [gradient] = torch.autograd.grad(given.masked(losses).sum(), logprobs, materialize_grads=True)
        return {"the loss": losses, "the gradient": gradient}

    def losses(self, given: Batch, logprobs: Tensor, entropy: Tensor) -> Tensor:
        policy = Current(given, Scores(logprobs, entropy if Need.ENTROPY in self.needs else None))
        return self.per_step(self.component.loss(given, policy), given)

    def extremes(self) -> Iterator[tuple[str, Batch]]:
        yield from super().extremes()
        batch = self.batch
        unlikely = batch.logprobs - 100 * batch.mask
        yield "a ratio of exactly 1", batch.replace(new_logprobs=batch.logprobs)
        yield "a log-ratio of 100 (policy.ratio is safe from this)", batch.replace(logprobs=unlikely)
        yield "a log-ratio of -100 (policy.ratio is safe from this)", batch.replace(new_logprobs=unlikely)
        certain = dict.fromkeys(("logprobs", "new_logprobs", "entropy"), torch.zeros_like(unlikely))
        yield "a policy that is certain, with log-probs and entropy of zero", batch.replace(**certain)


class ValueProbe(Probe):
    component: Value

    def __init__(self, run: Setup, component: Value) -> None:
        with torch.no_grad():  # a last layer that starts at zero would hide every fault
            for weight in component.module.parameters():
                weight.add_(0.1 * torch.randn_like(weight))
            batch = every_episode(run).batch
            if isinstance(component, LinearValue) and component.solves:
                design = component.design(component.states(value_features(run, batch, None)), batch)
                component.solve([(design, batch.scores)])
        super().__init__(run, component)
        self.batch = batch.replace(targets=batch.scores)

    def results(self, batch: Batch, given: Batch) -> Results:
        given.values, given.targets = batch.values.clone(), batch.targets.clone()
        predicted = self.per_step(predict_values(self.run, given, None), given)
        losses = self.per_step(self.component.loss(given.masked(predicted), given), given)
        return {"the prediction": predicted, "the loss": losses}


PROBES: dict[str, Any] = {"advantage": AdvantageProbe, "objective": ObjectiveProbe, "value": ValueProbe}


@contextmanager
def probing(subject: Subject) -> Iterator[Probe]:
    with hosted(subject, *LISTABLE) as run:
        yield PROBES[subject.kind](run, getattr(run, subject.kind))
