"""Comparing a component with the truth. Every episode is listed, so there is no sampling noise to allow for."""

import math

import numpy as np
import torch
from torch import Tensor

from alignrl import Batch, CheckFailed, Need, NotApplicable, Setup, Subject
from alignrl_checks.episodes import END, LISTABLE, POLICY, SMALL_MDP, every_episode, every_group, mdp_episodes
from alignrl_checks.hosts import GROUP_SIZE, hosted
from alignrl_checks.probes import AdvantageProbe, ObjectiveProbe, as_declared
from alignrl_policy_gradient import LinearValue, discounted_sums, predict_values, value_features
from alignrl_tabular import advantages, occupancy

ROUNDING = 1e-4
CRITIC_ERRORS = torch.tensor([0.3, -0.5, 0.4, -0.3])
"""What the wrong critic adds to each state's value."""
FIT_STEPS = 200
FIT_TOLERANCE = 0.02
CLAIM = "It declares itself unbiased, and is not. Fix it, or if the bias is meant, set unbiased = False."


def _expected_gradient(run: Setup, kind: str, critic_errors: Tensor) -> Tensor:
    """Of the policy's logits. An advantage is paired with REINFORCE, and an objective with the true advantages."""
    episodes = mdp_episodes()
    if Need.GROUPS in run.needs:
        episodes = every_group(episodes, GROUP_SIZE)
    batch, chances = episodes.batch, episodes.chances
    logits = torch.tensor(POLICY[:END]).log().float().requires_grad_()
    policy = torch.distributions.Categorical(logits=logits[batch.observations])
    logprobs, entropy = batch.masked(policy.log_prob(batch.actions)), batch.masked(policy.entropy())
    batch.logprobs = batch.ref_logprobs = logprobs.detach()
    batch.entropy, batch.kl, batch.bootstrap = entropy.detach(), torch.zeros_like(batch.scores), torch.zeros(len(batch))
    batch.values = batch.masked(batch.values + critic_errors[batch.observations])
    batch.targets = discounted_sums(batch.rewards, 1.0)

    if kind == "objective":
        found = torch.tensor(advantages(SMALL_MDP, POLICY))[batch.observations, batch.actions]
    else:
        assert run.advantage is not None
        found = AdvantageProbe(run, run.advantage)(batch)["the advantage"]
    batch.advantages = batch.masked(found.float())
    losses = -batch.advantages * logprobs
    if kind != "advantage":
        assert run.objective is not None
        losses = ObjectiveProbe(run, run.objective).losses(as_declared(batch, run.objective), logprobs, entropy)
    # The other aggregations, like whitening, only scale the gradient of a large batch.
    if run.algorithm.options().get("aggregation") == "sequence-mean":
        chances = chances / batch.lengths * (chances * batch.lengths).sum()
    total = -(batch.masked(losses).sum(1) * chances).sum()
    return torch.autograd.grad(total, logits, materialize_grads=True)[0].double().flatten()


def _compare(found: Tensor) -> tuple[float, float, str]:
    """The relative error and the cosine to the policy gradient theorem's answer, and both in words."""
    theorem = occupancy(SMALL_MDP, POLICY)[:, None] * POLICY * advantages(SMALL_MDP, POLICY)
    true = torch.from_numpy(np.ascontiguousarray(theorem[:END])).flatten()
    bias, cosine = float((found - true).norm() / true.norm()), float(torch.cosine_similarity(found, true, 0))
    if bias <= ROUNDING:
        return bias, cosine, "no bias"
    angle, length = math.degrees(math.acos(min(max(cosine, -1), 1))), float(found.norm() / true.norm())
    return bias, cosine, f"a bias of {bias:.1%}: {angle:.1f}° off the true gradient, and {length:.2f} times as long"


def gradient(subject: Subject) -> str:
    with hosted(subject, *LISTABLE) as run:
        if run.advantage is None or run.objective is None:
            raise NotApplicable("It has a loop of its own, with no advantage and objective to take a gradient of.")
        bias, cosine, words = _compare(_expected_gradient(run, subject.kind, 0 * CRITIC_ERRORS))
        if subject.kind != "objective" and Need.CRITIC in run.advantage.needed():
            wrong = _compare(_expected_gradient(run, subject.kind, CRITIC_ERRORS))[2]
            report = f"With a perfect critic it has {words}.\n"
            report += f"With a wrong critic it has {wrong}, on episodes of up to 3 steps."
        else:
            report = f"It has {words}."
        if not cosine > ROUNDING:
            fault = "the sign is wrong" if cosine < -ROUNDING else "it does not depend on the rewards"
            raise CheckFailed(f"{report}\nIts expected gradient does not raise the return: {fault}.")
        if getattr(run, subject.kind).unbiased and not bias <= ROUNDING:
            raise CheckFailed(f"{report}\n{CLAIM}")
    return report


def _fit(run: Setup, batch: Batch, weights: Tensor) -> Tensor:
    """Rprop needs no learning rate to suit the network, and there is no noise here to upset it."""
    assert run.value is not None
    with torch.no_grad():
        scores = run.task.score(batch, {Need.HIDDEN}) if run.value.reads == Need.HIDDEN else None
    trained = [weight for weight in run.value.module.parameters() if weight.requires_grad]
    linear = run.value if isinstance(run.value, LinearValue) and run.value.solves else None
    optimizer = torch.optim.Rprop([{"params": trained}], lr=1e-3)
    for _ in range(FIT_STEPS):
        if linear is not None:
            with torch.no_grad():
                design = linear.design(linear.states(value_features(run, batch, scores)), batch)
                linear.solve([(design._replace(weights=weights[design.steps].float()), batch.targets)])
        predicted = batch.masked(predict_values(run, batch, scores))
        loss = (batch.masked(run.value.loss(predicted, batch.replace(values=predicted.detach()))) * weights).sum()
        if not loss.requires_grad and linear is not None:
            continue
        if not loss.requires_grad:
            raise CheckFailed("No gradient reaches the network's parameters.")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return predicted.detach()


def values(subject: Subject) -> str:
    with hosted(subject, *LISTABLE) as run:
        episodes = every_episode(run)
        batch, weights = episodes.batch, episodes.batch.mask * episodes.chances[:, None]
        batch.targets = discounted_sums(batch.rewards, 1.0)
        true, fitted = batch.values[batch.mask], _fit(run, batch, weights)[batch.mask]
        spread = torch.cov(torch.stack([true, fitted]).double(), correction=0, aweights=weights[batch.mask])
        shares = weights[batch.mask] / weights.sum()
        bias = float(shares @ (fitted - true).double())
        error = float((shares @ (fitted - true).double().square() / spread[0, 0]).sqrt())
        report = (
            f"Fitted to returns on the {run.task.name} task, it has a bias of {round(bias, 3) + 0:+.3f}, "
            f"and its error is {error:.1%} of the true values' deviation."
        )
        if not spread[0, 1] / spread.diagonal().prod().sqrt().clamp(min=1e-9) > 0.5:
            raise CheckFailed(f"{report}\nIts predictions do not follow the true values.")
        if getattr(run, subject.kind).unbiased and not error <= FIT_TOLERANCE:
            raise CheckFailed(f"{report}\n{CLAIM}")
    return report
