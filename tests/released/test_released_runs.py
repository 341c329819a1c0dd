"""Runs that a released commit wrote open whole with today's code, and go on as that commit would have."""

import json
import os
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
from torch.testing import assert_close

import alignrl
from tests.runs import meaningful_weights, untimed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("released")]

RELEASES = {1: "49dcab3"}
"""A commit for each format version."""
HERE = Path(__file__).parent
TEXT = ["ppo-head", "ppo-critic", "ppo-lora", "grpo", "rloo", "sft", "dpo"]
OBSERVATIONS = {**dict.fromkeys(TEXT, "w5 w6"), "gym-ppo": [0.0, 1.0, 0.0], "dqn": [0.0] * 4, "tabular": 36}
each_run = pytest.mark.parametrize("name", [*OBSERVATIONS, "reward-model"])


def declare_own_plugins(code):
    """These entry points hide today's, which name plugins and hooks that the release does not have."""
    project = tomllib.loads((code / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (folder := code / f"alignrl_trainer-{project['version']}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    plugins = "".join(f"{name} = {module}\n" for name, module in project["entry-points"]["alignrl"].items())
    (folder / "entry_points.txt").write_text(f"[alignrl]\n{plugins}")


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    code, runs = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("runs")
    archive = code / "release.tar"
    subprocess.run(["git", "archive", "--output", archive, RELEASES[request.param]], cwd=HERE.parents[1], check=True)
    with tarfile.open(archive) as files:
        files.extractall(code, filter="data")
    declare_own_plugins(code)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(code), str(code / "plugins")])}
    subprocess.run([sys.executable, HERE / "write_runs.py"], cwd=runs, env=environment, check=True)
    for state in runs.glob("*/*/checkpoints/*/state.json"):
        assert json.loads(state.read_text())["format_version"] == request.param
    return runs


def assert_has(found, expected):
    """Every figure that the release wrote. Today's code may add others."""
    if isinstance(expected, dict):
        for name in expected.keys() - {"versions"}:
            assert_has(found[name], expected[name])
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_has(one, other)
    else:
        assert found == (pytest.approx(expected, rel=1e-4, abs=1e-5) if isinstance(expected, float) else expected)


@each_run
def test_a_finished_run_loads_evaluates_and_reports(released, name):
    run = alignrl.load(released / name / "unbroken")
    if name in OBSERVATIONS:
        assert run.policy.act(OBSERVATIONS[name]) is not None
    else:
        chosen, rejected = run.policy.score(["w5 w6"] * 2, [" w5 w7", " w6"])
        assert chosen != rejected
    summary, result = run.summary, alignrl.evaluate(run.path, quiet=True)
    figures = summary.keys() & {"reward", "kl", "loss", "accuracy", "samples", "evaluated_on"}
    assert figures & {"reward", "loss"} and not result["notes"]
    assert_has(result, {figure: summary[figure] for figure in figures})
    assert "<svg" in alignrl.write_report(run.path).read_text(encoding="utf-8")


@each_run
@pytest.mark.parametrize("stage", ["finished", "interrupted"])
def test_a_resumed_run_ends_as_the_release_would_have(released, name, stage):
    unbroken, run = (alignrl.load(released / name / folder) for folder in ("unbroken", stage))
    assert len(run.metrics) == 2 and run.finished == (stage == "finished")
    alignrl.resume(run.path, iterations=3, quiet=True)  # so that the last step is from a checkpoint of today's
    alignrl.resume(run.path, iterations=4, quiet=True)
    assert_has(untimed(run), untimed(unbroken))
    assert_has(run.samples, unbroken.samples)
    assert_close(meaningful_weights(run), meaningful_weights(unbroken), atol=1e-5, rtol=1e-4)
