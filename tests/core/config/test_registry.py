import json
import sys
import textwrap

import pytest

import alignrl
from tests.bandit import Bandit

OBJECTIVE = '''
import alignrl

class Mine(alignrl.Objective):
    """The plain surrogate."""

    name = "{name}"

    scale: float = 2.0
    """A factor."""

    def loss(self, batch, policy):
        return -self.scale * policy.ratio * batch.advantages
'''
MINE = OBJECTIVE.format(name="mine")
BROKEN = {
    "import no_such_module": "No module named 'no_such_module'",
    "def oops(:": "SyntaxError",
    "raise SystemExit(3)": "SystemExit",
    "x = 1": "defines no hook",
    "def alignrl_objectivs(): return []": "Did you mean 'alignrl_objectives'?",
    "import alignrl\n@alignrl.hookimpl\ndef alignr_values(): return []": "Did you mean 'alignrl_values'?",
    "def alignrl_run_started(rnu): pass": "rnu",
    "def alignrl_objectives(): return 1 / 0": "ZeroDivisionError",
    "def alignrl_objectives(): return [int]": "not a subclass of alignrl.Objective",
    MINE.replace("def loss", "def los"): "Mine must define loss",
}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes a package with this source look installed."""
    names = []

    def install(name, source):
        names.append(name)
        info = tmp_path / "site" / f"{name}-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[alignrl]\n{name} = {name}\n")
        (info.parent / name).mkdir()
        (info.parent / name / "__init__.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(info.parent)
        return info.parent / name

    yield install
    for module in [module for module in sys.modules if module.partition(".")[0] in names]:
        del sys.modules[module]


def test_list_shows_options_and_the_package(installed, cli):
    installed("extra", MINE)
    assert "scale = 2.0  [float]  A factor." in cli("list", "mine")[1]
    assert "[extra (extra)]\n" + " " * 25 + "options: scale\n" in cli("list")[1]
    items = json.loads(cli("list", "objectives", "--json")[1])
    packages = {item["name"]: item["package"] for item in items}
    assert (packages["mine"], packages["gspo"]) == ("extra (extra)", "alignrl-trainer (policy-gradient)")


def test_every_built_in_and_each_of_its_options_is_described(cli):
    for item in json.loads(cli("list", "--json")[1]):
        assert item["about"] and all(option["about"] for option in item.get("options", [])), item["name"]


def test_a_package_may_gather_its_components_from_its_modules(installed):
    folder = installed("extra", "from alignrl_policy_gradient import PPOClip\nfrom extra.losses import Mine")
    (folder / "losses.py").write_text(MINE)
    registry = alignrl.Registry()
    assert registry.find("objective", "mine").__name__ == "Mine"
    assert registry.clashes("objective") == []


def test_one_file_can_hold_a_component_and_an_event_hook(tmp_path, cli):
    file = tmp_path / "mine.py"
    file.write_text(MINE + "\ndef alignrl_run_finished(run):\n    (run.path / 'seen').touch()\n")
    run = alignrl.train(task=Bandit, objective="mine", plugins=[file], out=tmp_path / "run", quiet=True)
    assert (run.path / "seen").exists() and run.config["objective"] == {"name": "mine", "scale": 2.0}


@pytest.mark.parametrize(("source", "reason"), BROKEN.items(), ids=range(len(BROKEN)))
def test_a_broken_plugin_is_named_and_stops_only_the_runs_that_use_it(source, reason, installed, cli):
    folder = installed("faulty", source)
    status, _, error = cli("list")
    assert status == 0 and "faulty" in error and reason in error
    assert "faulty" in alignrl.configure(task=Bandit).registry.problems[0]
    with pytest.raises(alignrl.UserError, match=r"(?s)no objective 'mine'.*faulty"):
        alignrl.configure(task=Bandit, objective="mine")
    status, _, error = cli("train", "toy", "--plugin", folder / "__init__.py")
    assert status == 2 and "faulty" in error and reason in error


def test_none_of_a_broken_plugins_hooks_run(installed, tmp_path, capsys):
    installed("faulty", "def alignrl_iteration_finished(run): 1 / 0\ndef alignrl_run_started(rnu): pass")
    assert alignrl.train(task=Bandit, out=tmp_path / "run").finished
    assert "The plugin faulty (faulty) is broken" in capsys.readouterr().out


def test_a_clash_between_two_packages_stops_only_the_runs_that_use_the_name(installed, cli):
    installed("first", MINE)
    installed("second", MINE)
    assert alignrl.configure(task=Bandit).objective.name == "ppo-clip"
    with pytest.raises(alignrl.UserError, match="comes from both") as error:
        alignrl.configure(task=Bandit, objective="mine")
    assert "first" in str(error.value) and "second" in str(error.value)
    assert str(error.value) in cli("list")[2]


def test_an_installed_package_cannot_replace_or_block_a_built_in(installed, cli):
    installed("usurper", OBJECTIVE.format(name="ppo-clip"))
    config = alignrl.configure(task=Bandit)
    assert type(config.objective).__name__ == "PPOClip"
    [problem] = config.registry.problems
    assert "usurper" in problem and "The built-in one is used" in problem
    assert cli("list")[2].count(problem) == 1


def test_a_file_that_was_asked_for_is_never_passed_over(tmp_path):
    (file := tmp_path / "mine.py").write_text(OBJECTIVE.format(name="ppo-clip"))
    with pytest.raises(alignrl.UserError, match=r"comes from both.*mine\.py"):
        alignrl.configure(task=Bandit, plugins=[file])
