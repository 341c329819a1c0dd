"""One run of the learning benchmark: `train.py TASK ALGORITHM OUT [key=value ...]`. Only its logs are kept."""

import shutil
import sys
from pathlib import Path

from tasks import TASKS

import alignrl
from alignrl.config.raw import parse_overrides

if __name__ == "__main__":
    task, algorithm, out, *overrides = sys.argv[1:]
    getattr(alignrl, "tune_process", lambda: None)()  # as the command line does; the release did so by itself
    config = TASKS[task].config(Path(out).parent)
    config["task"]["name"] = "text"
    run = alignrl.train(config | {"algorithm": algorithm}, out=out, **parse_overrides(overrides))
    for large in ("checkpoints", "model"):
        shutil.rmtree(run.path / large)
