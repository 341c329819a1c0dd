"""alignrl's side of a workload that has a config: `ours.py WORKLOAD [key=value ...]`. Prints a JSON line."""

import json
import sys
import tempfile
from contextlib import suppress

from clock import HERE, Clock

import alignrl
from alignrl.config.raw import parse_overrides


class Reached(Exception):
    pass


class Timer(Clock):
    def __init__(self, workload):
        self.workload = workload

    def alignrl_run_started(self):
        self.start()

    def alignrl_iteration_finished(self, metrics):
        self.lap(metrics.get("reward"), metrics.get("kl"), metrics.get("length"))
        if self.workload == "to-reward" and self.reached:
            raise Reached


def main(workload, *overrides):
    alignrl.tune_process()  # as the command line does
    timer = Timer(workload)
    with tempfile.TemporaryDirectory() as folder, suppress(Reached):
        alignrl.train(HERE / f"{workload}.toml", out=folder, plugins=[timer], quiet=True, **parse_overrides(overrides))
    print(json.dumps({"workload": workload} | timer.figures(workload)))


if __name__ == "__main__":
    main(*sys.argv[1:])
