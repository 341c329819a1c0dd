import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import alignrl
from alignrl import UserError
from alignrl.sweeps import scheduling
from alignrl.sweeps.grid import parse_grid
from tests.bandit import Bandit
from tests.core.report.test_report import MARKUP, Page
from tests.runs import assert_same_run

WALK = {"task": {"name": "mdp", "env": "gridworld"}, "algorithm": {"name": "sarsa", "episodes": 1}, "iterations": 3}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,2.5,true", [1, 2.5, True]),
        ("sarsa,q-learning", ["sarsa", "q-learning"]),
        ("[64,64],[32]", [[64, 64], [32]]),
        ('"a,b",c', ["a,b", "c"]),
        ("{a=1,b=2},{a=3}", [{"a": 1, "b": 2}, {"a": 3}]),
        ("it's,that's", ["it's", "that's"]),
        ("[64,64]", None),
        ('"a,b"', None),
        ("plain", None),
    ],
)
def test_a_value_is_split_at_the_commas_outside_brackets_and_quotes(text, values):
    assert parse_grid([f"k={text}"]) == (({"k": values}, []) if values else ({}, [f"k={text}"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seed=0,"], "empty value"),
        (["seed=0,1", "seed=2"], "given twice"),
        (["algorithm.alpha=0.1,fast"], "With algorithm.alpha=fast"),
        (["algorithm.alpah=0.1,0.2"], "alpha"),
        (["task.env=gridworld,gridwrold"], "gridwrold"),
        (["seed"], "key=value"),
    ],
)
def test_a_bad_combination_is_refused_before_anything_trains(tmp_path, cli, arguments, message):
    code, _, error = cli("sweep", "cliff-walking", *arguments, "--out", tmp_path / "sweep")
    assert code == 2 and message in error and not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_each_combination_is_the_run_that_train_makes(tmp_path):
    grid = {"algorithm.alpha": [0.1, 0.5], "seed": range(2)}
    sweep = alignrl.sweep(WALK, grid, out=tmp_path / "sweep", jobs=2, quiet=True)
    assert [run.path.name for run in sweep.runs] == [
        f"algorithm.alpha={a}_seed={s}" for a in (0.1, 0.5) for s in (0, 1)
    ]
    lone = alignrl.train(WALK, algorithm={"alpha": 0.5}, seed=1, out=tmp_path / "lone", quiet=True)
    assert_same_run(sweep.runs[3], lone)
    assert (
        "paired by 2 seeds" in Page(sweep.report).pieces
        and "Saved in" in (sweep.runs[0].path / "output.log").read_text()
    )
    page = sweep.report.read_bytes()
    assert alignrl.write_report(sweep.path).read_bytes() == page
    assert "paired by 2 seeds" in Page(alignrl.write_report(*sweep.path.iterdir(), out=tmp_path)).pieces


def test_a_sweep_grows_and_keeps_its_runs_and_another_is_refused(tmp_path):
    def sweep(seeds, **changes):
        return alignrl.sweep(WALK, {"seed": seeds}, out=tmp_path, jobs=1, quiet=True, **changes)

    summary = sweep([0, 1, 1]).runs[1].path / "summary.json"
    written = summary.stat().st_mtime_ns
    assert "3 seeds" in Page(sweep([1, 2]).report).pieces and summary.stat().st_mtime_ns == written
    with pytest.raises(UserError, match=r"has algorithm\.epsilon=0\.1, and this one would have 0\.3"):
        sweep([0, 1], algorithm={"epsilon": 0.3})
    with pytest.raises(UserError, match="not a sweep's folder"):
        alignrl.sweep(WALK, {"seed": [0]}, out=summary.parent)


@pytest.mark.parametrize("kept", [0, 2])
def test_a_failed_run_costs_only_itself_and_is_tried_again(tmp_path, kept):
    def fail(run, metrics):
        if run.path.name == "seed=0" and metrics["iteration"] == 2:
            raise ValueError(MARKUP)

    def sweep(*plugins):
        return alignrl.sweep(
            {"keep_checkpoints": kept},
            {"seed": [0, 1]},
            task=Bandit,
            plugins=plugins,
            out=tmp_path / "sweep",
            quiet=True,
        )

    broken = sweep(SimpleNamespace(alignrl_iteration_finished=fail))
    page = Page(broken.report)
    assert [*broken.failed] == ["seed=0"] and [run.path.name for run in broken.runs] == ["seed=1"]
    assert MARKUP in page.text and "script" not in page.tags
    assert_same_run(sweep().runs[0], alignrl.train(task=Bandit, out=tmp_path / "lone", quiet=True))


def test_any_value_gives_a_folder_of_its_own_inside_the_sweep(tmp_path):
    notes = ["../up", "a/b", "a-b", "A-b", "x" * 300, MARKUP, "https://me:hunter2secret@example.invalid/x"]
    sweep = alignrl.sweep(None, {"task.notes": notes}, task=Bandit, iterations=1, out=tmp_path / "sweep", quiet=True)
    assert len({run.path.name.lower() for run in sweep.runs}) == len(notes)
    assert {run.path.resolve().parent for run in sweep.runs} == {sweep.path} and "script" not in Page(sweep.report).tags
    for path in tmp_path.rglob("*"):
        assert "hunter2" not in path.name and (path.is_dir() or b"hunter2" not in path.read_bytes())


def test_small_runs_share_the_cores_and_the_memory_and_a_large_one_takes_all(monkeypatch):
    small, large = alignrl.configure(WALK, device="cpu"), alignrl.configure(task=Bandit)
    monkeypatch.setattr(scheduling, "cores", lambda: 8)
    for gigabytes, configs, expected in [(99, [small], 8), (3, [small], 3), (0, [small], 1), (99, [small, large], 1)]:
        monkeypatch.setattr(scheduling, "free_memory", lambda device, free=gigabytes << 30: free)
        assert scheduling.runs_at_once(configs) == expected


def test_sarsa_earns_more_on_the_cliff_and_q_learning_finds_the_shorter_path(tmp_path, cli):
    code, out, _ = cli("sweep", "cliff-walking", "algorithm.name=q-learning,sarsa", "--out", tmp_path, "--jobs", 1)
    best, _, gain = [line.split() for line in out.splitlines() if line.startswith("algorithm.name=")]
    assert code == 0 and best[1] == "-13" and float(gain[1]) < 0 < float(gain[3].strip("[,"))
    page = Page(tmp_path / "report.html")
    assert "close up" in page.text and "100 runs" in page.pieces
    bands = [value for name, value in page.attributes if name == "style" and "fill-opacity" in value]
    assert len({*bands}) == 2


PLUGIN = """
import os, time
from pathlib import Path
import alignrl

@alignrl.hookimpl
def alignrl_iteration_finished(run, metrics):
    folder = Path(__file__).parent
    if (folder / "crash").exists() and run.path.name == "seed=0":
        os.kill(os.getpid(), 9)
    if (folder / "slow").exists():
        (folder / f"{run.path.name}.pid").write_text(str(os.getpid()))
        time.sleep(0.2)
"""


@pytest.mark.slow
def test_a_run_whose_process_dies_is_reported_and_the_rest_go_on(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "crash").touch()
    sweep = alignrl.sweep(WALK, {"seed": range(3)}, plugins=[plugin], jobs=2, out=tmp_path / "sweep", quiet=True)
    assert "signal 9" in sweep.failed["seed=0"] and [run.finished for run in sweep.runs] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_worker_and_goes_on_to_the_same_runs(tmp_path, cli, number):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "slow").touch()
    command = [
        "sweep",
        "cliff-walking",
        "seed=0,1,2",
        "algorithm.runs=1",
        "--out",
        tmp_path / "sweep",
        "--plugin",
        plugin,
    ]
    process = subprocess.Popen([sys.executable, "-m", "alignrl", *command, "--jobs", "2"], stderr=subprocess.PIPE)
    while len(pids := [int(pid) for file in tmp_path.glob("*.pid") if (pid := file.read_text())]) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    workers = [*map(psutil.Process, pids)]
    os.kill(process.pid, number)
    error = process.communicate(timeout=120)[1].decode()  # the workers hold this pipe too
    assert "Traceback" not in error and ("0 of 3 runs finished" in error) == (number == signal.SIGINT)
    alive = psutil.wait_procs(workers, timeout=10)[1]
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)

    (tmp_path / "slow").unlink()
    code, out, _ = cli(*command, "--jobs", 1)
    assert code == 0 and out.count("resuming") == 2
    assert "Resuming after iteration" in (tmp_path / "sweep/seed=1/output.log").read_text()
    lone = alignrl.train(
        "cliff-walking", seed=1, algorithm={"runs": 1}, plugins=[plugin], out=tmp_path / "lone", quiet=True
    )
    assert_same_run(alignrl.load(tmp_path / "sweep/seed=1"), lone)
