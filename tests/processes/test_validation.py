"""Validation on two real processes. This file is also their script: `test_validation.py FOLDER`."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import alignrl
from tests.processes.launch import torchrun
from tests.processes.scenarios import SMOOTH
from tests.runs import assert_same_run, assert_same_training, weights
from tests.text import tiny
from tests.text.test_validation import Countdown

CASES = {
    "parallel": {},
    "sharded": {"shard": True},
    "sharded-lora": {"shard": True, "task": {"lora": 2, "export_precision": "bf16"}},
}


def train(folder, case, out, model="start", **changes):
    changes = {"iterations": 3, "reward": Countdown, "algorithm": SMOOTH | {"kl_coef": 0}} | CASES[case] | changes
    return tiny.train(folder / f"{case}-{out}", str(folder / model), **changes)


def main(folder):
    for case in CASES:
        train(folder, case, "plain")
        train(folder, case, "first", iterations=1)
        train(folder, case, "validated", iterations=9, eval_every=1, patience=2)
        resumed = train(folder, case, "resumed", iterations=1, eval_every=1, patience=2)
        alignrl.resume(resumed.path, iterations=9, reward=Countdown, quiet=True)
    if torch.distributed.get_rank() == 1:  # whichever process comes first exports the checkpoint
        assert (alignrl.load(folder / "one/checkpoints/000002").model_folder / "config.json").exists()
    torch.distributed.barrier()
    train(folder, "parallel", "from-checkpoint", "one/checkpoints/000002", iterations=1)


@pytest.mark.slow
def test_two_processes_validate_stop_and_resume_together(tmp_path):
    one = tiny.train(tmp_path / "one", tiny.save(tmp_path / "start", tiny.model()), reward="length")
    assert torchrun("-m", "tests.processes.test_validation", tmp_path, cwd=tmp_path).returncode == 0
    for case in CASES:
        plain, first, validated, resumed = (
            alignrl.load(tmp_path / f"{case}-{out}") for out in ("plain", "first", "validated", "resumed")
        )
        assert validated.summary["stopped_early"] and len(validated.validation) == 3
        assert_same_training(plain, validated)
        assert_same_run(validated, resumed)
        for run in (validated, resumed):
            best = load_file(run.path / "best/model.safetensors")
            assert_close(best, weights(first)["model.safetensors"], atol=0, rtol=0)
    exported = load_file(one.path / "model-000002/model.safetensors")
    assert_close(exported, weights(one)["model.safetensors"], atol=0, rtol=0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
