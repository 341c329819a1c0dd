"""Train the Gymnasium recipes on several seeds, and print a table of the final policies' returns.

Exits with status 1 if a median misses its target.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import alignrl

TARGETS = {
    **{f"cartpole-{method}": 475 for method in ("ppo", "trpo", "dqn")},
    **{f"acrobot-{method}": -100 for method in ("ppo", "trpo", "dqn")},
    **{f"pendulum-{method}": -250 for method in ("ppo", "trpo")},
    "pendulum-defaults": -250,
}
NOTHING_SET = {"pendulum-defaults": {"task": {"name": "gym", "env": "Pendulum-v1"}, "algorithm": "ppo"}}


def train(recipe: str, seed: int) -> tuple[float, int, float]:
    """The final policy's mean return, the steps that training took, and the run's processor time."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        run = alignrl.train(
            NOTHING_SET.get(recipe, recipe), seed=seed, device="cpu", out=Path(folder) / "run", quiet=True
        )
        return run.summary["reward"], run.metrics[-1]["steps"], time.process_time() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(TARGETS), help="all of them, if none is named")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - set(TARGETS):
        parser.error(f"no target for {', '.join(unknown)}. Choose from: {', '.join(TARGETS)}")

    print("| recipe | target | median | each seed | steps | seconds a run |\n|---|---|---|---|---|---|")
    missed = False
    for recipe in arguments.recipes:
        returns, steps, seconds = zip(*(train(recipe, seed) for seed in arguments.seeds), strict=True)
        median, each = statistics.median(returns), ", ".join(f"{value:.0f}" for value in returns)
        missed |= median < TARGETS[recipe]
        row = f"{recipe} | {TARGETS[recipe]} | {median:.0f} | {each} | {steps[0]:,} | {statistics.median(seconds):.1f}"
        print(f"| {row} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
