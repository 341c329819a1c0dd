"""Each figure says what it came from, and a run finds its own files wherever its project goes."""

import json
import shutil
import signal

import pytest

import alignrl
from alignrl import UserError
from alignrl.config.relocation import ORIGIN
from tests.bandit import Constant
from tests.core.judged import Judged
from tests.core.report.test_report import Page
from tests.core.training.test_resume import after, train
from tests.text import tiny

REWARD = "def pay(completions):\n    return [-len(text) / {} for text in completions]\n"


def as_format_1(folder):
    """Without the records that it lacked."""
    (folder / ORIGIN).unlink()
    (folder / "model/provenance.json").unlink()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.save(folder / "start", tiny.model())
    tiny.save(folder / "judge", tiny.classifier(labels=["score"]))
    return folder


@pytest.fixture
def project(tmp_path, models):
    """A text run that learns nothing, beside all of its files."""
    root = shutil.copytree(models, tmp_path / "project")
    (root / "prompts.txt").write_text("\n".join(tiny.PROMPTS))
    (root / "rewards.py").write_text(REWARD.format(1))
    rewards = [f"{root}/rewards.py:pay", {"name": "model", "model": root / "judge", "weight": 0}]
    options = {"task": {"data": root / "prompts.txt"}, "algorithm": {"learning_rate": 0}, "iterations": 1}
    tiny.train(root / "runs/a", str(root / "start"), reward=rewards, **options)
    return root


@pytest.mark.parametrize("place", ["rewards.py", "a neighbour"])
def test_a_changed_reward_judges_both_ends_of_the_run(project, place):
    folder = project / "runs/a"
    if place == "a neighbour":  # which no digest covers
        (project / "rewards.py").write_text(REWARD.format(f"float(open({str(project / 'unit')!r}).read())"))
        (project / "unit").write_text("1")
        assert "notes" not in alignrl.resume(folder, quiet=True).summary
        (project / "unit").write_text("100")
    else:
        (project / "rewards.py").write_text(REWARD.format(100))
    old = alignrl.load(folder).summary["before"]["reward"]
    summary = alignrl.resume(folder, iterations=2, quiet=True).summary
    assert summary["reward"] == summary["before"]["reward"] == pytest.approx(old / 100)
    assert "the earlier metrics are by the old one" in Page(folder / "report.html").text


def test_eval_names_what_has_changed_with_no_checkpoints_left(project):
    folder = project / "runs/a"
    shutil.rmtree(folder / "checkpoints")
    result = alignrl.evaluate(folder, quiet=True)
    assert result["notes"] == [] and result["inputs"] == alignrl.load(folder).summary["inputs"]

    tiny.save(project / "start", tiny.model(seed=1))
    (project / "rewards.py").write_text(REWARD.format(100))
    result = alignrl.evaluate(folder, quiet=True)
    [model, reward] = result["notes"][:2]
    assert "task.model" in model and "reward 'pay' is not what" in reward and "training_reward" in result

    as_format_1(folder)
    assert "no record of its data and starting model" in alignrl.evaluate(folder, quiet=True)["notes"][0]


def test_two_rewards_of_one_name_are_recorded_apart(tmp_path):
    files = [tmp_path / "a.py", tmp_path / "b.py"]
    for file in files:
        file.write_text(REWARD.format(1).replace("len(text)", "text"))
    objects = {"task": Judged, "value": Constant, "quiet": True}
    alignrl.train(reward=[f"{file}:pay" for file in files], iterations=1, out=tmp_path / "run", **objects)
    files[0].write_text(files[0].read_text() + "# edited")
    assert alignrl.evaluate(tmp_path / "run", **objects)["notes"] == [
        "The reward 'pay' is not what the run trained with."
    ]


@pytest.mark.parametrize("format_version", [1, 2])
def test_an_extension_that_is_stopped_loses_nothing_and_dates_each_figure(tmp_path, capsys, format_version):
    run = train(tmp_path, iterations=3)
    summary = run.summary
    if format_version == 1:
        as_format_1(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        alignrl.resume(
            tmp_path, iterations=9, plugins=[after(6, lambda: signal.raise_signal(signal.SIGINT))], quiet=True
        )
    assert run.summary == summary and not run.finished
    assert "logged 6 of 9 iterations. Its result is from iteration 3" in Page(tmp_path / "report.html").text

    result = alignrl.evaluate(tmp_path)
    assert (result["iterations"], result["reward"]) == (3, summary["reward"])
    assert "model is from iteration 3" in capsys.readouterr().out and result["notes"][0].endswith("iterations=6")

    assert alignrl.resume(tmp_path, iterations=6, quiet=True).finished
    assert "Latest evaluation" not in Page(tmp_path / "report.html").text
    result = alignrl.evaluate(tmp_path, quiet=True)
    assert (result["iterations"], result["notes"]) == (6, [])


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_a_project_resumes_elsewhere_with_its_own_files(project, tmp_path, capsys, carry, format_version):
    if format_version == 1:
        as_format_1(project / "runs/a")
    (tmp_path / "deeper").mkdir()
    there = tmp_path / "deeper/renamed"
    carry(project, there)
    assert alignrl.evaluate(there / "runs/a", quiet=True)["notes"] == []

    (there / "rewards.py").write_text("def pay(completions):\n    return [7] * len(completions)\n")
    run = alignrl.resume(there / "runs/a", iterations=2)
    assert run.metrics[1]["reward"] == 7 and "renamed/rewards.py has changed" in capsys.readouterr().out
    assert str(project) not in (run.path / "config.toml").read_text() + json.dumps(run.summary)
    if project.exists():
        assert alignrl.load(project / "runs/a").config["task"]["model"] == str(project / "start")

    tiny.save(there / "judge", tiny.classifier(labels=["score"], seed=1))
    with pytest.raises(UserError, match=r"reward model .* has changed"):
        alignrl.resume(run.path, quiet=True)


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_run_that_moves_alone_keeps_its_files(project, tmp_path, format_version):
    if format_version == 1:
        as_format_1(project / "runs/a")
    config = alignrl.load(project / "runs/a").config
    (tmp_path / "archive").mkdir()
    (tmp_path / "archive/rewards.py").write_text("another project's")
    assert alignrl.load(shutil.move(project / "runs/a", tmp_path / "archive")).config == config
