"""Training with the component, on problems whose best policy is known."""

import copy
import math
import time
from collections.abc import Iterator

import numpy as np

from alignrl import CheckFailed, Iteration, Metrics, Need, NotApplicable, Setup, Subject
from alignrl_checks.hosts import GRIDWORLD, TOY, hosted
from alignrl_tabular import MDP, mdp_of, state_values, uniform_policy, value_iteration

EVALUATE_EVERY = 5
GRIDWORLD_ITERATIONS = 400
"""The fewest that are allowed. Some sound methods, such as off-policy Monte Carlo control, are slow."""
CPU_SECONDS = 10
"""Stops an algorithm whose default number of iterations is meant for larger problems."""
ESTIMATE_TOLERANCE = 0.05
TOY_SHARE = 0.8
HINT = "Its default options may not suit, or its update may not reach the policy."


def _iterate(run: Setup, iteration: int) -> Iteration:
    run.reseed("iteration", iteration, 0)
    return run.algorithm.iterate(iteration)


def _evaluations(run: Setup) -> Iterator[tuple[int, Metrics]]:
    deadline = time.thread_time() + CPU_SECONDS
    for iteration in range(1, run.settings.iterations + 1):
        last = _iterate(run, iteration).done or iteration == run.settings.iterations or time.thread_time() > deadline
        if last or iteration % EVALUATE_EVERY == 0:
            yield iteration, run.algorithm.evaluate()
        if last:
            return


def gridworld(subject: Subject) -> str:
    with hosted(subject, GRIDWORLD) as run:
        mdp = mdp_of(run.task)
        assert mdp is not None
        run.settings.iterations = max(run.settings.iterations, GRIDWORLD_ITERATIONS)
        if run.algorithm.options().get("policy") is not None:
            return _prediction(run, mdp)
        optimum = float(mdp.start @ value_iteration(mdp).values)
        for iteration, result in _evaluations(run):
            report = f"After {iteration} iterations its greedy policy's return is {result['reward']:.4g}."
            if math.isclose(result["reward"], optimum, abs_tol=1e-6):
                return f"{report} That is the optimum."
    raise CheckFailed(f"{report} The optimum is {optimum:.4g}. {HINT}")


def _prediction(run: Setup, mdp: MDP) -> str:
    """An algorithm that is given a policy has only to find its values."""
    if run.algorithm.options()["policy"] != "random":
        raise NotApplicable("It is given a policy, and the check knows the values of only policy=random.")
    true = state_values(mdp, uniform_policy(mdp.allowed))
    for iteration, result in _evaluations(run):
        if "estimates" not in result:
            raise NotApplicable("It is given its policy, and `evaluate` returns no `estimates` of its values.")
        error = np.linalg.norm(result["estimates"] - true) / np.linalg.norm(true)
        report = f"After {iteration} iterations its estimates are {error:.1%} from its policy's true values."
        if error <= ESTIMATE_TOLERANCE:
            return report
    raise CheckFailed(f"{report} They should be within {ESTIMATE_TOLERANCE:.0%}.")


def toy(subject: Subject) -> str:
    """Judged by reward, since many sound methods settle elsewhere than at the KL-regularised optimum."""
    with hosted(subject, TOY) as run:
        start = run.task.evaluate()
        first, best = start["reward"], start["optimal_reward"]
        goal = first + TOY_SHARE * (best - first)
        for iteration, result in _evaluations(run):
            report = f"After {iteration} iterations the reward has gone from {first:.3f} to {result['reward']:.3f}."
            if result["reward"] >= goal:
                return f"{report} The optimal policy's is {best:.3f}."
    raise CheckFailed(f"{report} It should reach {goal:.3f}, {TOY_SHARE:.0%} of the way to the optimum's. {HINT}")


def resuming(subject: Subject) -> None:
    """Iterations 2 and 3 of an unbroken run, against those of a new run that is given the state after the first."""
    with hosted(subject, GRIDWORLD, TOY) as run:
        if _iterate(run, 1).done:
            raise NotApplicable("It is done after one iteration.")
        saved = {key: copy.deepcopy(part.state()) for key, part in run.config.components().items()}
        unbroken = _two_more(run)
    with hosted(subject, GRIDWORLD, TOY) as run:
        for key, part in run.config.components().items():
            part.load_state(saved[key])
        resumed = _two_more(run)
    for name, figure in unbroken.items():
        if repr(figure) != repr(resumed.get(name)):
            raise CheckFailed(
                f"{name} is {figure!r:.40} in an unbroken run and {resumed.get(name)!r:.40} in a resumed one. "
                "`state` and `load_state` must carry all that changes in training, the optimizer included."
            )


def _two_more(run: Setup) -> Metrics:
    figures: Metrics = {}
    for iteration in (2, 3):
        result = _iterate(run, iteration)
        figures |= {f"Iteration {iteration}'s {name}": value for name, value in result.metrics.items()}
        if result.done:
            break
    if Need.ROLLOUTS in run.needs:
        figures["The sum of the weights"] = sum(
            float(weight.detach().double().sum()) for weight in run.task.parameters()
        )
    return {name: value for name, value in figures.items() if "seconds" not in name}
