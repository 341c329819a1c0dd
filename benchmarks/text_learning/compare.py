"""Train on each text task at the defaults, and print reward and KL at equal samples.

On the untuned tasks, PPO is also set against that of the release 0.1.0 with `value_coef=0`, its best setting. The exit
status is 1 if it is clearly worse there, or if its reward ends clearly below its peak. Runs that the folder already
holds are not repeated.
"""

import argparse
import io
import math
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tasks import TASKS

import alignrl

HERE = Path(__file__).parent
RELEASE = "49dcab3"
SEEDS = (0, 1)
WINDOW = 10


def methods(task: str) -> list[tuple[str, int]]:
    compared = [] if TASKS[task].tuned else [("ppo", SEEDS[1]), *(("released", seed) for seed in SEEDS)]
    return [("ppo", SEEDS[0]), ("grpo", SEEDS[0]), *compared]


def train(folder: Path, task: str, method: str, seed: int) -> None:
    out = folder / f"{task}-{method}-{seed}"
    if (out / "summary.json").exists():
        return
    environment, arguments = os.environ | {"OMP_NUM_THREADS": "1"}, [method, out, f"seed={seed}"]
    if method == "released":
        environment["PYTHONPATH"] = os.pathsep.join([str(folder / RELEASE), str(folder / RELEASE / "plugins")])
        arguments = ["ppo", *arguments[1:], "algorithm.value_coef=0"]
    with out.with_suffix(".log").open("w") as log:
        subprocess.run([sys.executable, HERE / "train.py", task, *arguments], env=environment, stdout=log, check=True)


def paired_gain(new: list[alignrl.Run], old: list[alignrl.Run]) -> tuple[float, list[float]]:
    """Two runs of one seed complete the same held-out prompts with the same random numbers."""
    samples = [[sample for run in runs for sample in run.summary["samples"]] for runs in (new, old)]
    gains = [one["reward"] - other["reward"] for one, other in zip(*samples, strict=True)]
    return float(np.mean(gains)), alignrl.mean_interval(gains, [sample["prompt"] for sample in samples[0]])


def fall_from_peak(run: alignrl.Run) -> tuple[float, float]:
    """How far the last window's mean reward is below the best window's, and two standard errors of that gap."""
    windows = np.lib.stride_tricks.sliding_window_view([line["reward"] for line in run.metrics], WINDOW)
    best, last = windows[windows.mean(1).argmax()], windows[-1]
    return best.mean() - last.mean(), 2 * math.sqrt((best.var(ddof=1) + last.var(ddof=1)) / WINDOW)


def show(folder: Path, tasks: list[str]) -> bool:
    """Returns whether PPO missed a target."""

    def runs(task: str, method: str, seeds: tuple[int, ...] = SEEDS) -> list[alignrl.Run]:
        return [alignrl.load(folder / f"{task}-{method}-{seed}") for seed in seeds]

    def results(some: list[alignrl.Run]) -> str:
        return ", ".join(f"{run.summary['reward']:.3g} at {run.summary['kl']:.1f}" for run in some)

    print("| task | samples | before | PPO | GRPO | PPO's explained variance |\n|---|---|---|---|---|---|")
    for task in tasks:
        [ppo], grpo = runs(task, "ppo", SEEDS[:1]), runs(task, "grpo", SEEDS[:1])
        explained = np.median([line["explained_variance"] or 0 for line in ppo.metrics])
        start = f"{len(ppo.metrics) * ppo.config['algorithm']['batch_size']:,} | {ppo.summary['before']['reward']:.3g}"
        print(f"| {task} | {start} | {results([ppo])} | {results(grpo)} | {explained:.2f} |")

    print("\n| task | PPO | 0.1.0 | paired gain | fall from the peak |\n|---|---|---|---|---|")
    missed = False
    for task in [task for task in tasks if not TASKS[task].tuned]:
        new, old = runs(task, "ppo"), runs(task, "released")
        (gain, (low, high)), falls = paired_gain(new, old), list(map(fall_from_peak, new))
        missed |= high < 0 or any(fall > noise for fall, noise in falls)
        fell = ", ".join(f"{fall:.2g} ± {noise:.2g}" for fall, noise in falls)
        print(f"| {task} | {results(new)} | {results(old)} | {gain:+.3g} [{low:+.3g}, {high:+.3g}] | {fell} |")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help="all of them, if none is named")
    parser.add_argument("--out", type=Path, default=Path("runs/text-learning"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"there is no task {', '.join(unknown)}. Choose from: {', '.join(TASKS)}")

    folder = arguments.out.absolute()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parents[1], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / RELEASE, filter="data")
    for task in arguments.tasks:
        TASKS[task].config(folder)  # trains any reward model, before runs race for it
    with ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = [pool.submit(train, folder, task, *run) for task in arguments.tasks for run in methods(task)]
    for job in jobs:
        job.result()
    return int(show(folder, arguments.tasks))


if __name__ == "__main__":
    sys.exit(main())
