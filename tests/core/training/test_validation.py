"""Validation, the best model and patience, on a run whose score at each iteration is known."""

import json
import math
import shutil

import pytest

import alignrl
from alignrl import UserError
from alignrl.training.validation import automatic_interval
from tests.bandit import Bandit
from tests.core.training.test_resume import saved
from tests.runs import assert_same_run

PEAKS_AT_4 = [1.0, 2.0, 3.0, 9.0, 5.0, 4.0, 3.0, 2.0]


class Scripted(alignrl.Algorithm):
    """Its policy holds the number of the last iteration, and scores what the script says, plus a little noise."""

    name = "scripted"
    evaluates_start = True
    script: list[float] = PEAKS_AT_4
    noise: float = 0.01
    bonus: float = 0.0
    adjustable = {"bonus"}

    def iterate(self, iteration):
        self.run.task.logits.data.fill_(iteration)
        return alignrl.Iteration({"reward": 0.0})

    def evaluate(self):
        score = [0.0, *self.script][int(self.run.task.logits.detach()[0])] + self.bonus
        return {"reward": (score if score >= 0 else math.nan) + self.noise * self.run.rng("evaluation").random()}


def train(out, *plugins, quiet=True, algorithm=None, **settings):
    algorithm = {"name": Scripted, **(algorithm or {})}
    settings = {"iterations": 8, "eval_every": 1} | settings
    return alignrl.train(task=Bandit, algorithm=algorithm, out=out, quiet=quiet, plugins=plugins, **settings)


def resume(path, *plugins, algorithm=None, **settings):
    algorithm = {"name": Scripted, **(algorithm or {})}
    return alignrl.resume(path, task=Bandit, algorithm=algorithm, quiet=True, plugins=plugins, **settings)


def iteration_in(folder):
    return int(alignrl.load(folder, task=Bandit, algorithm=Scripted).policy[0])


def test_a_run_that_peaks_ends_with_its_best_model_and_says_so(tmp_path, capsys):
    heard = []

    class Listener:
        def alignrl_validation_finished(self, run, metrics):
            heard.append((metrics, run.validation[-1]))

    run = train(tmp_path, Listener(), quiet=False)
    assert [int(line["reward"]) for line in run.validation] == PEAKS_AT_4
    assert heard == [(line, line) for line in run.validation]
    assert run.validation[0].keys() == {"iteration", "reward", "kl", "source"}
    assert (iteration_in(tmp_path / "best"), iteration_in(tmp_path)) == (4, 8)
    assert f"peaked at iteration 4. That model is in {tmp_path / 'best'}" in capsys.readouterr().out
    best, chose = run.summary["best"], run.validation[3]
    assert best["iteration"] == 4 and int(best["reward"]) == 9 and best["reward"] != chose["reward"]
    assert best["reward"] - 9 == pytest.approx(run.summary["reward"] - 2)  # the last model's random numbers
    assert [path.name for path in tmp_path.glob("checkpoints/best/*")] == ["000004"]


@pytest.mark.parametrize("script", [[1, 2, 3, 4], [4, 1, 1, 4]])
def test_there_is_no_best_folder_when_the_last_model_is_as_good(tmp_path, script):
    run = train(tmp_path, iterations=4, algorithm={"script": script})
    assert "best" not in run.summary and not [*tmp_path.glob("best"), *tmp_path.glob("checkpoints/best/*")]


def test_the_last_iteration_is_validated_between_two_intervals(tmp_path):
    assert [line["iteration"] for line in train(tmp_path, eval_every=3).validation] == [3, 6, 8]


def test_a_score_that_is_not_finite_is_never_the_best(tmp_path):
    assert train(tmp_path, iterations=3, algorithm={"script": [-1, 2, -1]}).summary["best"]["iteration"] == 2


def test_an_extension_keeps_the_best_up_to_date(tmp_path):
    script = {"script": [1, 5, 2, 1, 7]}
    train(tmp_path, iterations=2, algorithm=script)
    assert resume(tmp_path, iterations=4, algorithm=script).summary["best"]["iteration"] == 2
    assert iteration_in(tmp_path / "best") == 2
    assert "best" not in resume(tmp_path, iterations=5, algorithm=script).summary
    assert not (tmp_path / "best").exists()


def test_patience_stops_a_run_until_it_is_lifted(tmp_path):
    run = train(tmp_path, patience=2)
    assert run.finished and run.summary["stopped_early"] and len(run.metrics) == 6
    assert run.summary["best"]["iteration"] == 4
    assert len(resume(tmp_path).metrics) == 6
    assert len(resume(tmp_path, patience=3).metrics) == 7
    assert len(resume(tmp_path, patience="none").metrics) == 8 and "stopped_early" not in run.summary


def test_a_tie_is_no_gain(tmp_path):
    assert len(train(tmp_path, patience=2, algorithm={"script": [1] * 8}).metrics) == 3


def test_patience_turns_automatic_validation_on_and_needs_it(tmp_path):
    assert not (train(tmp_path / "unknown cost", eval_every="auto").path / "validation.jsonl").exists()
    assert len(train(tmp_path / "patient", eval_every="auto", patience=2).metrics) == 6
    for off in (0, "none"):
        with pytest.raises(UserError, match="patience counts validations"):
            train(tmp_path / "off", eval_every=off, patience=2)


@pytest.mark.parametrize("cost", [0.01, 0.5, 1, 2, 4, 37])
def test_automatic_validation_adds_under_a_tenth(cost):
    for iterations in range(1, 2000):
        every = automatic_interval(iterations, cost)
        evaluations = len({*range(every, iterations, every), iterations}) + 1 if every else 0
        assert evaluations * cost < iterations / 10 and evaluations <= 21
        assert every or 3 * cost >= iterations / 10


class Photographer:
    """Copies the run's folder at every event. Each copy is what `kill -9` would have left."""

    def __init__(self, folder):
        self.folder, self.copies = folder, []

    def alignrl_iteration_finished(self, run):
        self.copies.append(shutil.copytree(run.path, self.folder / str(len(self.copies))))

    alignrl_validation_finished = alignrl_iteration_finished


@pytest.mark.parametrize(("eval_every", "checkpoint_every"), [(1, 3), (2, 1)])
def test_a_run_that_is_killed_at_any_event_resumes_exactly(tmp_path, eval_every, checkpoint_every):
    photographer = Photographer(tmp_path / "copies")
    settings = {"eval_every": eval_every, "checkpoint_every": checkpoint_every, "patience": 3 // eval_every}
    unbroken = train(tmp_path / "unbroken", photographer, **settings)
    assert unbroken.summary["stopped_early"] and len(photographer.copies) >= 9
    for folder in photographer.copies:
        run = resume(folder)
        assert_same_run(unbroken, run)
        assert iteration_in(folder / "best") == 4


def test_the_best_model_of_the_last_checkpoint_outlives_a_better_one(tmp_path):
    photographer, script = Photographer(tmp_path / "copies"), {"script": [5, 1, 1, 9, 1, 1, 1, 1]}
    train(tmp_path / "unbroken", photographer, checkpoint_every=3, algorithm=script)
    killed = photographer.copies[8]
    assert len(alignrl.load(killed).metrics) == 5
    assert resume(killed, iterations=3, algorithm=script).summary["best"]["iteration"] == 1
    assert iteration_in(killed / "best") == 1


def test_a_lost_best_model_costs_the_run_nothing_else(tmp_path):
    train(tmp_path, iterations=6)
    (tmp_path / "checkpoints/best/000004/tensors.safetensors").write_bytes(b"")
    run = resume(tmp_path, iterations=8)
    assert run.finished and iteration_in(tmp_path) == 8 and iteration_in(tmp_path / "best") == 4
    assert run.summary["best"]["iteration"] == 4


def test_after_a_change_the_best_model_is_judged_anew_and_the_change_is_recorded(tmp_path):
    train(tmp_path, iterations=5)
    run = resume(tmp_path, iterations=8, algorithm={"bonus": 100.0})
    assert run.summary["best"]["iteration"] == 4 and iteration_in(tmp_path) == 8
    assert run.changes == [{"iteration": 5, "option": "algorithm.bonus", "old": 0.0, "new": 100.0}]
    assert "After iteration 5, algorithm.bonus was changed from 0.0 to 100.0." in run.summary["notes"]


def test_any_checkpoint_can_be_loaded_evaluated_and_exported(tmp_path):
    run, objects = train(tmp_path / "run", checkpoint_every=3), {"task": Bandit, "algorithm": Scripted}
    for name, iteration in {"checkpoints/000006": 6, "best": 4, "checkpoints/best/000004": 4}.items():
        result = alignrl.evaluate(run.path / name, quiet=True, **objects)
        assert (result["iterations"], int(result["reward"])) == (iteration, PEAKS_AT_4[iteration - 1])
        assert iteration_in(run.path / name) == iteration and not result["notes"]
    assert not (run.path / "evaluation.json").exists()
    assert json.loads((run.path / "model-000006/evaluation.json").read_text())["iterations"] == 6
    assert Bandit.load_policy(alignrl.export(run.path, out=tmp_path / "newest", **objects))[0] == 8
    with pytest.raises(UserError, match="not empty"):
        alignrl.export(run.path, out=tmp_path / "newest", **objects)
    with pytest.raises(UserError, match=r"The run has: model, best, .*checkpoints/000006"):
        alignrl.load(run.path / "checkpoints/000002")
    with pytest.raises(UserError, match="newest checkpoint"):
        resume(run.path / "checkpoints/000006")


@pytest.mark.parametrize(
    ("settings", "meanwhile"), [({"keep_checkpoints": 0}, []), ({"drop_checkpoints": True}, [6, 7])]
)
def test_checkpoints_can_be_off_or_dropped_at_the_end(tmp_path, settings, meanwhile):
    photographer = Photographer(tmp_path / "copies")
    run = train(tmp_path / "run", photographer, checkpoint_every=1, **settings)
    assert saved(photographer.copies[-1]) == meanwhile
    assert not [*run.path.glob("checkpoints/**/*.safetensors")] and iteration_in(run.path / "best") == 4
    with pytest.raises(UserError, match="drop_checkpoints=false"):
        resume(run.path)


def test_a_short_run_that_dropped_its_checkpoints_is_extended_by_training_again(tmp_path):
    run = train(tmp_path / "run", iterations=5, drop_checkpoints=True)
    with pytest.raises(UserError, match="no usable checkpoint"):
        resume(run.path, iterations=7, algorithm={"bonus": 1.0})
    assert_same_run(resume(run.path, iterations=7), train(tmp_path / "unbroken", iterations=7))
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(line | {"seconds": 90}) + "\n" for line in run.metrics))
    with pytest.raises(UserError, match="no usable checkpoint"):
        resume(run.path, iterations=8)


def test_the_opening_lines_show_what_matters_and_what_was_changed(tmp_path, capsys):
    alignrl.train(task=Bandit, algorithm={"warmup": 0}, out=tmp_path)
    opening = capsys.readouterr().out.partition(str(tmp_path / "config.toml"))[0]
    assert "warmup=0" in opening and "learning_rate=0.1" in opening and "seed=0" in opening
    assert "adam_beta1" not in opening and "keep_checkpoints" not in opening
