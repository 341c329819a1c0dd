"""The library leaves the program that calls it as it was, and does not depend on that program's modes."""

import os
import platform
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import alignrl
from tests.runs import assert_same_run


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


MODES = {
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "device": lambda: torch.device("meta"),
    "default device": lambda: setting(torch.set_default_device, "meta", None),
    "matmul": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "numpy errors": lambda: np.errstate(all="raise"),
}


def host():
    return {
        "modes": (torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled(), torch.is_grad_enabled()),
        "defaults": (torch.zeros(1).dtype, torch.zeros(1).device, torch.backends.mkldnn.matmul.fp32_precision),
        "numpy": np.geterr(),
        "environment": dict(os.environ),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "threads": (torch.get_num_threads(), threading.active_count()),
        "streams": (sys.stdout, sys.stderr),
    }


def train(out):
    small = {"algorithm": {"batch_size": 64, "epochs": 1}, "task": {"eval_episodes": 1}}
    return alignrl.train("cartpole-ppo", iterations=1, out=out, quiet=True, device="cpu", **small)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return train(tmp_path_factory.mktemp("usual"))


@pytest.mark.parametrize("mode", MODES)
def test_a_run_neither_feels_nor_changes_its_callers_modes(tmp_path, usual, mode):
    with MODES[mode]():
        before = host()
        run = train(tmp_path)
        result, policy = alignrl.evaluate(tmp_path, quiet=True), run.policy
        assert host() == before
    assert_same_run(usual, run)
    assert result["reward"] == usual.summary["reward"]
    assert all(weight.dtype == torch.float32 and not weight.is_inference() for weight in policy.parameters())


PAGE_FAULTS = """
import os, resource, sys
import numpy as np
import alignrl
from alignrl.cli import main
from tests.bandit import Bandit

def faults(size):
    np.ones(size, np.uint8)
    np.ones(size, np.uint8)
    start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        np.ones(size, np.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start

alignrl.train(task=Bandit, iterations=1, out=sys.argv[1], quiet=True)
# glibc learns to reuse blocks of up to 32 MB, unless `mallopt` was ever called. It maps larger ones afresh.
assert faults(24 << 20) < 20 < faults(40 << 20) and "LRU_CACHE_CAPACITY" not in os.environ
sys.argv[1:] = ["report", sys.argv[1]]
try:
    main()
finally:
    assert faults(40 << 20) < 20
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_only_the_command_line_tunes_the_allocator(tmp_path, pytestconfig):
    subprocess.run([sys.executable, "-c", PAGE_FAULTS, tmp_path], cwd=pytestconfig.rootpath, check=True)
