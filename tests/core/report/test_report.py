import json
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
import tomli_w
from scipy import stats

import alignrl
from alignrl import ReportSection, Run
from alignrl.report.curves import Curves
from alignrl.report.groups import Record, grouped
from alignrl.report.logs import MAX_POINTS
from alignrl.report.outcomes import Outcomes, difference
from tests.bandit import Bandit, Constant

MARKUP = '</td></style><script>alert(1)</script><img src="x" onerror="y">{{ 7*7 }} $\\frac{ &amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.pieces = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.pieces)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.pieces.append(data.strip())


def written(folder, rewards=(0.0, 1.0), *, seed=0, summary=None, extra=(), validation=(), **algorithm):
    """A run's folder with these rewards in its log."""
    folder.mkdir(parents=True)
    config = {"seed": seed, "iterations": 9, "task": {"name": "bandit"}, "algorithm": {"name": "ppo", **algorithm}}
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    lines = ({"iteration": at, "seconds": 1.0, "reward": r, **dict(extra)} for at, r in enumerate(rewards, 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if validation:
        lines = ({"iteration": at, "reward": reward, "source": "held-out"} for at, reward in validation.items())
        (folder / "validation.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if summary:
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def groups_of(*folders):
    return grouped([Record(Run(folder), alignrl.Registry()) for folder in folders])


def test_every_run_writes_one_offline_page(tmp_path):
    run = alignrl.train(task=Bandit, algorithm={"kl_coef": 0.1}, out=tmp_path, quiet=True)
    page = Page(tmp_path / "report.html")
    assert f"{run.summary['reward']:.4g}" in page.pieces and "reward against kl" in page.text
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert "http" not in (tmp_path / "report.html").read_text(encoding="utf-8").replace("http-equiv", "")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_a_run_that_stops_still_gets_a_report(tmp_path, failure):
    def fail(metrics):
        if metrics["iteration"] == 2:
            raise failure

    with pytest.raises(failure):
        alignrl.train(task=Bandit, out=tmp_path, quiet=True, plugins=[SimpleNamespace(alignrl_iteration_finished=fail)])
    assert "has not finished: it has logged 2 of 4" in Page(tmp_path / "report.html").text
    alignrl.resume(tmp_path, task=Bandit, value=Constant, quiet=True)
    assert "has not finished" not in Page(tmp_path / "report.html").text


def test_a_report_that_fails_does_not_lose_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("alignrl.report.render", lambda *arguments: 1 / 0)
    assert alignrl.train(task=Bandit, iterations=1, out=tmp_path).finished
    assert "Could not write report.html. ZeroDivisionError" in capsys.readouterr().out


def test_text_from_users_and_models_stays_text(tmp_path):
    stage = {"reward": 1.0, "samples": [{"prompt": MARKUP, "completion": "\u202e\ud800" + MARKUP, "reward": None}]}
    summary = stage | {"before": stage, "evaluated_on": MARKUP, MARKUP: 1.0}
    summary["best"] = stage | {"iteration": 1, "evaluated_on": MARKUP}
    first = written(tmp_path / "<b>", summary=summary, note=MARKUP, extra={MARKUP: 1})
    second = written(tmp_path / "other", note="plain", extra={MARKUP: 2}, validation={1: 0.5})
    many = [written(tmp_path / f"{n}", summary=summary, note=f"{n}{MARKUP}") for n in range(4)]
    (second / "samples.jsonl").write_text(json.dumps({"iteration": 1, "prompt": "logged", "completion": MARKUP}) + "\n")
    for folders in ([first], [first, *many], [first, second]):
        page = Page(alignrl.write_report(*folders, out=tmp_path / "page.html"))
        assert not {"script", "img"} & set(page.tags) and "onerror" not in dict(page.attributes)
        assert {MARKUP, "\\u202e\\ud800" + MARKUP, "<b>"} <= set(page.pieces)
    assert "logged" in page.pieces


def test_runs_that_differ_only_in_seed_are_one_mean_and_band(tmp_path, cli, monkeypatch):
    folders = [
        written(tmp_path / "a", [0, 1, 4], clip=0.1, summary={"reward": 1.0}),
        written(tmp_path / "b", [2, 5], clip=0.1, seed=1, summary={"reward": 2.0}),
        written(tmp_path / "c", [7, None, 9], clip=0.3),
    ]
    groups = groups_of(*folders)
    assert [group.label for group in groups] == ["algorithm.clip=0.1", "algorithm.clip=0.3"]
    seeds, single = (Curves(groups).of(group, "reward", "iteration") for group in groups)
    assert seeds.y.tolist() == [1, 3, 4] and np.isnan(seeds.radius[2])
    assert (seeds.y + seeds.radius)[:2] == pytest.approx(
        stats.ttest_1samp([[0, 1], [2, 5]], 0).confidence_interval().high
    )
    assert (single.x.tolist(), single.y.tolist(), single.radius) == ([1, 3], [7, 9], None)

    monkeypatch.chdir(tmp_path)
    assert cli("report", *folders)[0] == 0
    assert {"1.5", "[-4.853, 7.853]", "2 seeds"} <= set(Page(tmp_path / "report.html").pieces)


def test_labels_stay_short_and_always_tell_the_runs_apart(tmp_path):
    many = dict.fromkeys("abcd", 1)
    folders = [written(tmp_path / "p"), written(tmp_path / "q", name="grpo", **many)]
    assert [group.label for group in groups_of(*folders)] == ["algorithm.name=ppo", "algorithm.name=grpo"]
    twins = [written(tmp_path / parent / "run") for parent in "xy"]
    assert [group.label for group in groups_of(*twins)] == ["x/run", "y/run"]


def test_a_long_run_gives_a_small_page_with_the_same_curve(tmp_path):
    folder = written(tmp_path / "long", range(1, 100_001))
    [group] = groups_of(folder)
    curve = Curves([group]).of(group, "reward", "iteration")
    assert len(curve.x) == MAX_POINTS and np.allclose(curve.x, curve.y) and curve.x[-1] > 99_750
    path = alignrl.write_report(folder)
    assert path.stat().st_size < 50_000 and "100,000 iterations in 1 day, 3:46:40" in Page(path).text


def test_a_run_with_nothing_logged_and_bad_folders(tmp_path, cli):
    assert "logged 0 of 9" in Page(alignrl.write_report(written(tmp_path / "new", []))).text
    code, _, error = cli("report", tmp_path)
    assert code == 2 and "not a run's folder" in error
    (tmp_path / "new" / "metrics.jsonl").write_text("{broken\n")
    code, _, error = cli("report", tmp_path / "new")
    assert code == 2 and "metrics.jsonl is damaged" in error


@pytest.mark.parametrize("name", ["a.png", "a.PDF", "run/summary.json"])
def test_a_page_is_not_written_under_another_formats_name(tmp_path, cli, name):
    code, _, error = cli("report", written(tmp_path / "run"), "--out", tmp_path / name)
    assert code == 2 and "HTML page" in error and not (tmp_path / name).exists()


def test_a_plugin_adds_sections_and_a_broken_one_costs_only_itself(tmp_path):
    def sections(run):
        return [ReportSection("Broken", "{{ 1 / 0 }}"), ReportSection("Mine", "<em>{{ said }}</em>", {"said": MARKUP})]

    plugins = [SimpleNamespace(alignrl_report_sections=sections)]
    page = Page(alignrl.write_report(written(tmp_path / "run"), plugins=plugins))
    assert {"Mine", MARKUP} <= set(page.pieces) and "em" in page.tags and "script" not in page.tags
    assert "ZeroDivisionError" in page.text


def test_a_grid_gets_its_value_and_policy_maps(tmp_path):
    alignrl.train(task={"name": "mdp", "env": "gridworld"}, out=tmp_path, quiet=True)
    pieces = [piece for piece in Page(tmp_path / "report.html").pieces if piece]
    values = [float(piece.partition(": ")[2]) for piece in pieces if piece.startswith("state ") and piece[-1].isdigit()]
    assert len(values) == 25 and values[:5] == pytest.approx([21.98, 24.42, 21.98, 19.42, 17.48], abs=0.005)
    assert {"state 0: →", "state 2: ←"} <= set(pieces)


def test_a_components_own_metric_leads_the_screen_and_the_report_with_its_label(tmp_path, capsys):
    (file := tmp_path / "graded.py").write_text(
        "from tests.bandit import Bandit\n"
        "class Graded(Bandit):\n"
        "    name, headline_metrics, metric_labels = 'graded', ('grade',), {'grade': 'out of ten'}\n"
        "    def evaluate(self): return {'other': 1.5, 'grade': 7.5} | super().evaluate()"
    )
    alignrl.train(task="graded", iterations=1, plugins=[file], out=tmp_path / "run")
    screen, page = capsys.readouterr().out, alignrl.write_report(tmp_path / "run").read_text("utf-8")
    assert "grade 7.5" in screen and "other 1.5" not in screen
    assert page.index(">grade <") < page.index("out of ten") < page.index(">other <")


def settings_with(folder, *rewards_by_seed):
    return groups_of(
        *(
            written(folder / f"{clip}-{seed}", seed=seed, clip=clip, summary={"reward": reward})
            for clip, rewards in enumerate(rewards_by_seed)
            for seed, reward in rewards.items()
        )
    )


def test_settings_are_paired_by_seed_if_they_have_the_same_seeds_and_else_get_welchs_interval(tmp_path):
    base, same, other = {0: 1.0, 1: 4.0, 2: 2.5}, {2: 3.0, 0: 2.0, 1: 4.25}, {1: 9.0, 2: 3.0, 3: 5.0, 4: 7.5}
    groups = settings_with(tmp_path, base, same, other)
    paired, unpaired = (difference(group, groups[0], "reward")[0].interval for group in groups[1:])
    assert paired == pytest.approx(stats.ttest_rel([2, 4.25, 3], [1, 4, 2.5]).confidence_interval())
    welch = stats.ttest_ind([*other.values()], [*base.values()], equal_var=False)
    assert unpaired == pytest.approx(welch.confidence_interval())


def test_a_seed_with_no_finite_result_is_not_left_out_silently(tmp_path):
    some, none = Outcomes.of(settings_with(tmp_path, {0: 1.0, 1: None, 2: 3.0}, {0: None})).means
    assert some.cells[0].value == "2" and "n/a for 1 of 3" in some.cells[0].interval
    assert str(none.cells[0]) == "n/a"


def test_the_learners_of_several_seeds_make_one_band(tmp_path):
    learners = np.random.default_rng(0).normal(size=(2, 5))
    folders = [
        written(
            tmp_path / f"{seed}", [own.mean()], seed=seed, name="sarsa", runs=5, extra={"reward_stderr": stats.sem(own)}
        )
        for seed, own in enumerate(learners)
    ]
    [group] = groups = groups_of(*folders)
    curve = Curves(groups).of(group, "reward", "iteration")
    expected = stats.ttest_1samp(learners.ravel(), 0).confidence_interval()
    assert [*(curve.y - curve.radius), *(curve.y + curve.radius)] == pytest.approx(expected)


def test_validation_is_drawn_beside_training_and_the_best_model_is_marked(tmp_path):
    summary = {"reward": 1.5, "iterations": 4, "best": {"iteration": 2, "reward": 2.75}}
    folder = written(tmp_path / "run", [0, 3, 2, 1], validation={2: 3.5, 4: 1.25}, summary=summary)
    chart = Curves(groups_of(folder)).charts()[0]
    assert (chart.validation[0].x.tolist(), chart.validation[0].y.tolist(), chart.best) == ([2, 4], [3.5, 1.25], 2)
    assert {"validation", "best model", "from iteration 2, in best/", "2.75"} <= set(
        Page(alignrl.write_report(folder)).pieces
    )
    log = folder / "validation.jsonl"
    log.write_text(log.read_text().replace("held-out", "training"))
    assert {"validation on training data", "+1.25"} <= set(Page(alignrl.write_report(folder)).pieces)
    outcomes = Outcomes.of(groups_of(folder, written(tmp_path / "rising", clip=1, summary={"reward": 2.0})))
    assert [row.cells[outcomes.names.index("best model's reward")].value for row in outcomes.means] == ["2.75", "2"]


def test_supervised_settings_are_compared_by_their_loss_first(tmp_path):
    folders = [
        written(tmp_path / f"{n}", name="sft", epochs=n, summary={"kl": n * 1.0, "length": n * 2.0, "loss": 1 / n})
        for n in (1, 2)
    ]
    assert Outcomes.of(groups_of(*folders)).names[0] == "loss"
