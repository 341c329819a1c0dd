"""alignrl beside TRL, on inputs unlike the workloads': `variety.py [CASE ...]`. Prints a line for each case.

Each changes one thing in `to-reward.toml`. alignrl runs it through the command line.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from clock import HERE, prompts
from compare import TRL_GRPO, TRL_PPO, measure, native_precision, peer_python

import alignrl

WORDS = " ".join(prompts("review_prompts.jsonl")).split()
ENCODER = "task.model=distilbert/distilbert-base-uncased"


def text(rng, words):
    return " " + " ".join(rng.choices(WORDS, k=words))


def pair(rng):
    return {"prompt": text(rng, 40), "chosen": text(rng, 20), "rejected": text(rng, 20)}


# The overrides, and a function that makes a row of data if the case has its own.
CASES = {
    "base": ("", None),
    "gpt2": ("task.model=openai-community/gpt2", None),
    "fp32": ("precision=fp32", None),
    "lora": ("task.lora=16", None),
    "batch-4": ("algorithm.batch_size=4", None),
    "batch-512": ("algorithm.batch_size=512 iterations=2", None),
    "long-prompts": ("algorithm.batch_size=8 reward.truncate=true", lambda rng: {"prompt": text(rng, 490)}),
    "uneven": (
        "reward.truncate=true iterations=2",
        lambda rng: {"prompt": text(rng, rng.choice([3, 5, 8, 12, 20, 40, 80, 400]))},
    ),
    "sft": ("algorithm.name=sft algorithm.batch_size=16", pair),
    "dpo": ("algorithm.name=dpo algorithm.batch_size=16", pair),
    "reward-model": (f"algorithm.name=reward-model algorithm.batch_size=16 {ENCODER} reward=[]", pair),
}


def command_seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def train(folder, overrides, make_row):
    overrides = ["iterations=3", native_precision(), *overrides.split()]
    if make_row:
        rng = random.Random(0)
        (folder / "rows.jsonl").write_text("".join(json.dumps(make_row(rng)) + "\n" for _ in range(128)))
        overrides.append(f"task.data={folder / 'rows.jsonl'}")
    whole = command_seconds("-m", "alignrl", "train", HERE / "to-reward.toml", *overrides, "--out", folder / "run")
    laps = [line["seconds"] for line in alignrl.load(folder / "run").metrics]
    python = peer_python(TRL_GRPO if make_row is pair else TRL_PPO)
    # TRL holds the logits of every prompt token, so long prompts must go through it a few at a time.
    micro_batch = ["micro_batch=8"] if make_row not in (None, pair) else []
    peer = measure([python, "-m", "peers.language", "to-reward", *overrides, *micro_batch])["to-reward"]["iteration"]
    ours, rest = median(laps[1:]), whole - sum(laps)
    return f"iteration {ours:.2f} s  TRL {peer:.2f} s  {peer / ours:.1f}x  the rest of the command {rest:.1f} s"


def chores(folder):
    """What a run does besides train, from the command line and from a Python that has the libraries loaded."""
    marks = {}

    class Marks:
        def alignrl_iteration_finished(metrics):
            marks[metrics["iteration"]] = time.perf_counter() - metrics["seconds"], time.perf_counter()

    options = {"iterations": 2, "checkpoint_every": 1, "plugins": [Marks], "quiet": True}
    run = alignrl.train(HERE / "to-reward.toml", out=folder / "run", task={"eval_samples": 128}, **options)
    began = time.perf_counter()
    with alignrl.Setup(alignrl.configure(HERE / "to-reward.toml")).started():
        loaded = time.perf_counter()
    alignrl.evaluate(run.path, quiet=True)
    figures = {
        "checkpoint": marks[2][0] - marks[1][1],
        "Python set-up": loaded - began,
        "Python evaluate": time.perf_counter() - loaded,
        "eval": command_seconds("-m", "alignrl", "eval", run.path),
        "--help": command_seconds("-m", "alignrl", "--help"),
        "list": command_seconds("-m", "alignrl", "list"),
    }
    return "  ".join(f"{name} {seconds:.1f} s" for name, seconds in figures.items())


if __name__ == "__main__":
    for case in sys.argv[1:] or [*CASES, "chores"]:
        with tempfile.TemporaryDirectory() as name:
            print(
                f"{case:<13}", chores(Path(name)) if case == "chores" else train(Path(name), *CASES[case]), flush=True
            )
