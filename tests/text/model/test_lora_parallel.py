"""Adapters on two sharded processes against one. Under torchrun, this file is also the script that they run."""

import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import alignrl
from tests.processes.launch import torchrun
from tests.runs import weights
from tests.text import tiny
from tests.text.model.test_lora import supervised

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def train_both(folder, **settings):
    torch.manual_seed(0)
    twins = tiny.model()
    with torch.no_grad():
        twins.lm_head.weight[20:] = twins.lm_head.weight[tiny.EOS]
    adapted = get_peft_model(tiny.model("llama"), LoraConfig(r=2, target_modules=["v_proj"]))
    # A large epsilon keeps Adam from blowing rounding up into whole steps.
    settings |= {"precision": "fp32", "algorithm": {"learning_rate": 1e-2, "adam_epsilon": 1e-2}}
    supervised(folder / "token rows", "dpo", twins, {"lora": 2}, **settings)
    supervised(folder / "peft model", "dpo", adapted, **settings)


def test_sharded_processes_export_the_adapters_that_one_would(tmp_path):
    result = torchrun("-m", "tests.text.model.test_lora_parallel", tmp_path / "two", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    train_both(tmp_path / "one")
    for name in ("token rows", "peft model"):
        one, two = (alignrl.load(tmp_path / processes / name) for processes in ("one", "two"))
        assert_close(weights(two), weights(one), atol=1e-5, rtol=1e-4)
        assert two.summary["margin"] == pytest.approx(one.summary["margin"], abs=1e-5)


if __name__ == "__main__":
    train_both(Path(sys.argv[1]), shard=True)
