"""Kill runs at random moments, resume them, and compare each with an unbroken run.

python -m tests.processes.kills [KILLS_PER_KIND] [SEED]
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import alignrl
from tests.runs import assert_same_run
from tests.text import tiny

# Children fork from a server that has already imported the libraries, so a life takes a fraction of a second.
PRELOADED = ["tests.text.tiny", "alignrl_text.model.policy", "alignrl_dqn.plugin", "alignrl.training.api"]
SIGNALS = [signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT]


def configs(folder):
    model = tiny.save(folder / "start", tiny.model())
    reward = {"name": "python", "function": "tests.text.tiny:odd_words"}
    text = tiny.tables(model, value="critic", reward=reward, algorithm={"minibatches": 2, "kl_target": 1})
    small = {"device": "cpu", "iterations": 12, "checkpoint_every": 2}
    dqn = {"algorithm": {"gradient_steps": 8}, "task": {"eval_episodes": 2}}
    return {"text": (None, text | small), "dqn": ("cartpole-dqn", dqn | small), "tabular": ("cliff-walking", small)}


def live(folder, source, tables, started):
    class Announce:
        @staticmethod
        def alignrl_run_started():
            started.send(time.monotonic())

    options = {"quiet": True, "plugins": [Announce]}
    with suppress(KeyboardInterrupt):
        if (folder / "config.toml").exists():
            alignrl.resume(folder, **options)
        else:
            alignrl.train(source, out=folder, **options, **tables)


def start(context, folder, config):
    """Start or resume a run in a new process, and wait until it trains."""
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=live, args=(folder, *config, sender))
    process.start()
    sender.close()
    return process, receiver.recv()


def finish(context, folder, config):
    process, began = start(context, folder, config)
    process.join()
    assert process.exitcode == 0
    return time.monotonic() - began


def kill_once(context, folder, config, number, delay):
    """Returns what the signal met, or None if the run had ended. With no delay, it waits for a checkpoint write."""
    process, _ = start(context, folder, config)
    partial = folder / "checkpoints/.partial"
    if delay is None:
        while process.is_alive() and not ((folder / "checkpoints/000002").exists() and partial.exists()):
            pass
    else:
        time.sleep(delay)
    if not process.is_alive():
        return None
    os.kill(process.pid, number)
    process.join()
    return f"{number.name} in a checkpoint write" if partial.exists() else number.name


def main(kills=10, seed=0):
    context, rng, met = multiprocessing.get_context("forkserver"), random.Random(seed), Counter()
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for kind, config in configs(root).items():
            seconds = min(finish(context, root / f"{kind}-{copy}", config) for copy in ("unbroken", "again"))
            for attempt in range(100 * kills):
                done = sum(count for (of, _), count in met.items() if of == kind)
                if done == kills:
                    break
                folder = root / f"{kind}-{attempt}"
                aimed = done % 3 == 0
                number, delay = (signal.SIGKILL, None) if aimed else (rng.choice(SIGNALS), rng.uniform(0, seconds))
                if moment := kill_once(context, folder, config, number, delay):
                    met[kind, moment] += 1
                    finish(context, folder, config)
                    assert_same_run(alignrl.load(root / f"{kind}-unbroken"), alignrl.load(folder))
    for (kind, moment), count in sorted(met.items()):
        print(f"{kind}: {count} x {moment}")
    print(f"{met.total()} runs were killed, and each resume matched the unbroken run")
    return met


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
