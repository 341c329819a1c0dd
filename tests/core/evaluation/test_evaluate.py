import json

import numpy as np
import pytest
from scipy import stats

import alignrl
from alignrl import UserError
from alignrl.report.comparison import compare, diversity, mean_interval
from tests.bandit import Bandit, Constant
from tests.text import tiny


def figures(rewards, prompts=None):
    prompts = prompts or range(len(rewards))
    return {
        "samples": [{"prompt": str(p), "completion": "a", "reward": r} for p, r in zip(prompts, rewards, strict=True)]
    }


def test_with_distinct_prompts_the_intervals_are_students():
    before, after = np.random.default_rng(0).normal(size=(2, 20))
    result = compare(figures(after), figures(before))
    assert result["reward_interval"] == pytest.approx(stats.ttest_1samp(after, 0).confidence_interval())
    assert result["change"]["reward_interval"] == pytest.approx(stats.ttest_rel(after, before).confidence_interval())


def test_repeating_a_prompts_sample_does_not_narrow_the_interval():
    values = [0.1, 0.5, 0.2, 0.9]
    assert mean_interval(values * 8, "abcd" * 8) == pytest.approx(mean_interval(values, "abcd"))
    assert mean_interval(values, "aaaa") is None


def test_the_interval_covers_the_true_mean_when_prompts_differ_in_difficulty():
    rng, prompts = np.random.default_rng(0), np.arange(96) % 12
    intervals = [mean_interval(rng.normal(size=12)[prompts] + rng.normal(size=96), prompts) for _ in range(2000)]
    # Three standard errors of a share of 2,000.
    assert np.mean([low < 0 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("successes", [0, 700, 1000])
def test_a_success_rate_gets_wilsons_interval_even_at_the_ends(successes):
    interval = compare(figures([1.0] * successes + [0.0] * (1000 - successes)), None)["reward_interval"]
    assert interval == pytest.approx(stats.binomtest(successes, 1000).proportion_ci(method="wilson"), abs=1e-4)


def test_a_tie_is_half_a_win_and_an_unscored_pair_is_left_out():
    result = compare(figures([2, 2, 1, 0, None]), figures([1, 1, 1, 1, 5]))
    assert (result["win_rate"], result["change"]["reward"]) == (2.5 / 4, 0.25)
    assert compare(figures([2, 4], "ab"), figures([3, 1], "ba"))["change"]["reward_interval"] == [1, 1]
    assert "win_rate" not in compare(figures([2, 2], "ab"), figures([1, 1], "cd"))


def test_diversity_falls_as_completions_repeat():
    assert (diversity(["a b", "c d"]), diversity(["a b", "a b"]), diversity(["a a a a a"])) == (1, 0.5, 0.5)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "evaluation.json"}


def test_the_saved_policy_is_what_is_evaluated_and_the_run_is_left_alone(tmp_path):
    run = alignrl.train(task=Bandit, out=tmp_path, quiet=True)
    untouched = files_of(tmp_path)
    result = alignrl.evaluate(tmp_path, task=Bandit, value=Constant, quiet=True)
    assert result["before"]["reward"] == pytest.approx(2)
    assert result["reward"] == pytest.approx(2 * float(run.policy.softmax(0) @ run.policy.new_tensor([0, 1, 2])))
    assert result["change"]["reward"] > 0.1
    assert files_of(tmp_path) == untouched
    assert json.loads((tmp_path / "evaluation.json").read_text()) == result


def test_a_missing_object_or_model_is_named(tmp_path, cli):
    alignrl.train(task=Bandit, iterations=1, out=tmp_path, quiet=True)
    code, _, error = cli("eval", tmp_path)
    assert code == 2 and "task was a Python object" in error
    (tmp_path / "model").rename(tmp_path / "gone")
    with pytest.raises(UserError, match="alignrl resume"):
        alignrl.evaluate(tmp_path, task=Bandit)


def test_a_planners_policy_scores_the_known_optimum(tmp_path, cli):
    alignrl.train(task={"name": "mdp", "env": "CliffWalking-v1", "gamma": 1}, out=tmp_path, quiet=True)
    code, out, _ = cli("eval", tmp_path, "--json")
    assert code == 0 and json.loads(out)["reward"] == pytest.approx(-13)


def test_episodes_give_students_interval():
    returns = np.array([3.0, 5, 9, 4])
    result = compare({"reward": returns.mean(), "reward_std": returns.std(), "episodes": 4}, None)
    assert result["reward_interval"] == pytest.approx(stats.ttest_1samp(returns, 0).confidence_interval())


REWARDS = """
def odd(completion_ids, **columns):
    return [sum(token % 2 for token in ids) for ids in completion_ids]

def even(completion_ids, **columns):
    return [sum(1 - token % 2 for token in ids) for ids in completion_ids]
""".replace("(completion_ids", "(prompts, completions, completion_ids")


@pytest.fixture(scope="module")
def text_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    (folder / "rewards.py").write_text(REWARDS)
    task = {"data": [f"w{a} w{b}" for a in range(5, 20) for b in range(5, 20)], "eval_samples": 48}
    reward = {"name": "python", "function": f"{folder}/rewards.py:odd"}
    model = tiny.save(folder / "start", tiny.model())
    return tiny.train(folder / "run", model, task=task, reward=reward, iterations=12, algorithm={"batch_size": 32})


def test_a_text_run_is_measured_as_its_summary_was(text_run):
    result, summary = alignrl.evaluate(text_run.path, quiet=True), text_run.summary
    for now, then in ((result, summary), (result["before"], summary["before"])):
        assert [s["completion"] for s in now["samples"]] == [s["completion"] for s in then["samples"]]
        assert now["kl"] == pytest.approx(then["kl"], abs=1e-4)
    assert result["evaluated_on"] == "held-out prompts" and result["before"]["kl"] == 0 < result["kl"]
    assert result["change"]["reward_interval"][0] > 0 and result["win_rate_interval"][0] > 0.5
    assert result["notes"] == [] and "training_reward" not in result


def test_a_second_reward_shows_what_the_first_one_cost(text_run, cli):
    even = f"function={text_run.path.parent}/rewards.py:even"
    code, out, _ = cli("eval", text_run.path, f"reward.{even}")
    result = json.loads((text_run.path / "evaluation.json").read_text())
    assert code == 0 and "training reward" in out and "the second reward fell" in out
    assert result["change"]["reward"] < 0 and result["training_reward"]["reward"] == text_run.summary["reward"]
    assert "the second reward fell" in alignrl.write_report(text_run.path).read_text(encoding="utf-8")

    code, out, _ = cli("eval", text_run.path, "reward.1.name=python", f"reward.1.{even}", "reward.1.weight=0", "--json")
    beside = json.loads(out)
    assert beside["reward/even"] == result["reward"] and beside["reward"] == text_run.summary["reward"]
    assert "'even' fell" in beside["notes"][0]


def test_other_prompts_and_changed_data_and_what_the_terminal_gets(text_run, capsys):
    alignrl.evaluate(text_run.path, task={"eval_data": ["w5 \x1b[2J[red]", "w6"], "data": ["w7"], "eval_samples": 4})
    out = capsys.readouterr().out
    assert "4 completions of 2 prompts" in out and "\\x1b[2J[red]" in out and "\x1b" not in out
    assert out.count("is not what the run trained with") == 1 and "task.data is not" in out


def test_another_algorithm_cannot_read_the_model(tmp_path, cli):
    alignrl.train("cartpole-ppo", iterations=1, task={"eval_episodes": 1}, out=tmp_path, quiet=True)
    status, _, error = cli("eval", tmp_path, "algorithm.name=trpo")
    assert status == 2 and "cannot change algorithm.name" in error
