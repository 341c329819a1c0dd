"""The stages on two real processes against one. Under torchrun, this file is also the script that they run."""

import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

import alignrl
from tests.processes.launch import torchrun
from tests.runs import assert_same_run, untimed, weights
from tests.text import tiny
from tests.text.supervised import test_stages

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stages on two processes")]

# Three rows and small micro-batches give the processes unequal numbers of passes; one row leaves a process idle.
SCENARIOS = {
    "sft": ("sft", "causal", {"gradient_checkpointing": True}, 3),
    "dpo": ("dpo", "causal", {}, 3),
    "dpo-lora": ("dpo", "causal", {"lora": 2}, 1),
    "encoder": ("reward-model", "encoder", {}, 3),
    "decoder-lora": ("reward-model", "causal", {"lora": 2, "gradient_checkpointing": True}, 1),
}


def train(folder, name, out, **settings):
    stage, start, task, rows = SCENARIOS[name]
    # A large epsilon keeps Adam from blowing rounding up into whole steps, and lets a mis-scaled gradient show.
    algorithm = {"batch_size": rows, "adam_epsilon": 1e-2, "max_grad_norm": 0.5}
    changes = {"task": task | {"micro_batch_tokens": 12}, "algorithm": algorithm, "iterations": 4} | settings
    return test_stages.train(folder / f"{out}-{name}", stage, None, str(folder / start), **changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    tiny.save(folder / "causal", tiny.model())
    tiny.save(folder / "encoder", tiny.classifier("bert", intermediate_size=16))
    result = torchrun("-m", "tests.text.supervised.test_parallel", folder, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_processes_compute_the_run_that_one_does_and_resume_it(folder, name):
    one = train(folder, name, "one")
    assert_same_run(*(alignrl.load(folder / f"{out}-{name}") for out in ("sharded", "resumed")))
    moved = alignrl.resume(folder / f"moved-{name}", iterations=4, shard=False, quiet=True)
    for two in (moved, *(alignrl.load(folder / f"{out}-{name}") for out in ("parallel", "sharded"))):
        for expected, found in zip(untimed(one), untimed(two), strict=True):
            assert found == pytest.approx(expected, abs=1e-4, rel=1e-3)
        assert_close(weights(two), weights(one), atol=1e-5, rtol=1e-4)
        assert two.summary["loss"] == pytest.approx(one.summary["loss"], abs=1e-4)
    assert abs(one.summary["loss"] - one.summary["before"]["loss"]) > 1e-3


if __name__ == "__main__":
    runs = Path(sys.argv[1])
    for scenario in SCENARIOS:
        train(runs, scenario, "parallel")
        train(runs, scenario, "sharded", shard=True)
        train(runs, scenario, "moved", shard=True, iterations=2)
        alignrl.resume(train(runs, scenario, "resumed", shard=True, iterations=2).path, iterations=4, quiet=True)
