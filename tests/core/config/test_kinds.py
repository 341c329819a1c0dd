"""Plugins add kinds of component, and hooks."""

import json
import tomllib
from typing import Annotated, ClassVar

import pytest

import alignrl
from alignrl import hookspec
from alignrl.config.raw import parse_overrides, to_toml
from alignrl_policy_gradient import PPO
from tests.bandit import Bandit, Constant


class Tally(alignrl.Component):
    kind = "tally"
    plural = "tallies"
    default = "ones"

    step: int = 1
    signed: Annotated[bool, alignrl.Added(before=False)] = True

    def setup(self, run):
        self.count, self.is_open = 0, True

    def state(self):
        return {"count": self.count}

    def load_state(self, state):
        self.count = state["count"]

    def close(self):
        self.is_open = False


class Ones(Tally):
    """Count up."""

    name = "ones"


class Tens(Tally):
    """Count up faster."""

    name = "tens"

    step: int = 10

    def defaults(self, chosen):
        return {"algorithm": {"epochs": 3}}


class Counting(alignrl.Options):
    uses: ClassVar = {"tally"}


class Counted(Counting, PPO):
    name = "counted"
    uses = {"advantage", "objective"}

    def setup(self, run):
        super().setup(run)
        self.tally = run.component(Tally)
        assert self.tally.is_open

    def iterate(self, iteration):
        self.tally.count += self.tally.step
        result = super().iterate(iteration)
        result.metrics["count"] = self.tally.count
        return result


class Declares:
    def alignrl_kinds(self):
        return [Tally]

    def alignrl_algorithms(self):
        return [Counted]


class Provides:
    def alignrl_tallies(self):
        return [Ones, Tens]


PLUGINS = [Provides(), Declares()]
BASE = {"task": Bandit, "algorithm": "counted", "plugins": PLUGINS}
FILE = '''
import alignrl

class Shape(alignrl.Component):
    kind = "shape"
    plural = "shapen"

class Round(Shape):
    """A circle."""

    name = "round"
    radius: float = 1.0

def alignrl_kinds():
    return [Shape]
'''


@pytest.mark.parametrize(
    ("given", "name", "step"),
    [
        ({}, "ones", 1),
        ({"tally": "tens"}, "tens", 10),
        ({"tally": {"step": 2}}, "ones", 2),
        ({"tally": Tens(step=3)}, "tens", 3),
        (parse_overrides(["tally=tens", "tally.step=4"]), "tens", 4),
        (parse_overrides(["tally.step=4", "tally=tens"]), "tens", 4),
    ],
)
def test_a_new_kind_is_configured_like_any_other(given, name, step):
    config = alignrl.configure(**BASE, **given)
    assert config.tables()["tally"] == {"name": name, "step": step, "signed": True}
    assert config.algorithm.epochs == (3 if name == "tens" else 1)


def test_a_new_kind_is_set_up_saved_and_resumed(tmp_path):
    alignrl.train(**BASE, tally="tens", iterations=2, out=tmp_path, quiet=True)
    run = alignrl.resume(tmp_path, plugins=PLUGINS, task=Bandit, value=Constant, iterations=3, quiet=True)
    assert [line["count"] for line in run.metrics] == [10, 20, 30]
    with alignrl.Setup(alignrl.configure(**BASE)).started() as setup:
        tally = setup.component(Tally)
    assert not tally.is_open


def test_a_run_saved_before_the_kind_existed_gets_its_default_as_it_then_was(tmp_path):
    tables = tomllib.loads(to_toml(alignrl.configure(**BASE).tables()))
    del tables["tally"]
    (tmp_path / "config.toml").write_text(to_toml(tables))
    (tmp_path / "metrics.jsonl").touch()
    config = alignrl.configure(tmp_path / "config.toml", plugins=PLUGINS, task=Bandit, value=Constant)
    assert config.tables()["tally"] == {"name": "ones", "step": 1, "signed": False}


def test_a_kind_that_nothing_uses_is_left_out():
    config = alignrl.configure(task=Bandit, tally="tens", plugins=PLUGINS)
    assert list(config.unused) == ["tally"]
    with pytest.raises(alignrl.UserError, match=r'uses = \{"tally"\}'):
        alignrl.Setup(config).component(Tally)


def test_a_kind_that_no_plugin_declares_is_named():
    with pytest.raises(alignrl.UserError, match="no kind 'tally'"):
        alignrl.configure(task=Bandit, algorithm=Counted)


def test_a_files_kind_and_components_are_found_and_listed(tmp_path, cli):
    (file := tmp_path / "shapes.py").write_text(FILE)
    [item] = json.loads(cli("list", "shapen", "--json", "--plugin", file)[1])
    assert (item["kind"], item["name"], item["options"][0]["name"]) == ("shape", "round", "radius")
    assert "\nshapen\n  round" in cli("list", "--plugin", file)[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"shape"', '"seed"', "that name is taken"),
        ('"shape"', '"task"', "that name is taken"),
        ('"shape"', '"a.b"', "only letters"),
        ('"shapen"', '"checks"', "alignrl_checks is taken"),
        ("[Shape]", "[int]", "not a subclass of alignrl.Component"),
        ("[Shape]", "[]", "Round is of no known kind"),
        ("def alignrl_kinds", "def alignrl_shapem(): pass\ndef alignrl_kinds", "Did you mean 'alignrl_shapen'"),
    ],
)
def test_a_wrong_kind_is_named(tmp_path, old, new, message):
    (file := tmp_path / "shapes.py").write_text(FILE.replace(old, new))
    with pytest.raises(alignrl.UserError, match=message):
        alignrl.Registry([file])


class Specifications:
    @hookspec
    def alignrl_greetings(self, name):
        """Return a greeting."""


class Asks:
    def alignrl_hookspecs(self):
        return [Specifications]


class Answers:
    def alignrl_greetings(self, name):
        return f"Hello, {name}"


@pytest.mark.parametrize("plugins", [[Asks(), Answers()], [Answers(), Asks()]])
def test_a_plugin_declares_a_hook_that_another_implements(plugins):
    run = alignrl.Setup(alignrl.configure(task=Bandit, plugins=plugins))
    assert run.hooks.alignrl_greetings(name="world") == ["Hello, world"]


def test_a_hook_that_nothing_declares_is_an_error_unless_it_is_optional():
    class Careful:
        @alignrl.hookimpl(optionalhook=True)
        def alignrl_greetings(self, name): ...

    assert alignrl.Registry([Careful()]).problems == []
    with pytest.raises(alignrl.UserError, match="no hook 'alignrl_greetings'"):
        alignrl.Registry([Answers()])


def test_a_wrong_argument_is_blamed_on_the_plugin_that_has_it():
    class Careless:
        def alignrl_greetings(self, nmae): ...

    with pytest.raises(alignrl.UserError, match=r"plugin \S*Careless.*nmae"):
        alignrl.Registry([Careless(), Asks()])


class Listener(alignrl.Component):
    kind = "listener"
    standalone = True


class Diary(Listener):
    name = "diary"

    file: str = "diary"

    def setup(self, run):
        self.lines = []

    def alignrl_iteration_finished(self, metrics):
        self.lines.append(str(metrics["iteration"]))

    def alignrl_run_finished(self, run):
        (run.path / self.file).write_text(" ".join(self.lines))


class Listens:
    def alignrl_kinds(self):
        return [Listener]

    def alignrl_listeners(self):
        return [Diary]


def test_a_run_has_a_standalone_component_for_each_table_and_its_methods_are_hooks(tmp_path):
    base = {"task": Bandit, "algorithm": "ppo", "listener": ["diary", "diary"]}
    changes = parse_overrides(["listener.1.file=second", "algorithm=rloo", "iterations=2"])
    run = alignrl.train(base, plugins=[Listens()], out=tmp_path, quiet=True, **changes)
    assert (tmp_path / "diary").read_text() == (tmp_path / "second").read_text() == "1 2"
    assert [table["file"] for table in run.config["listener"]] == ["diary", "second"]
    for config in (
        alignrl.configure(task=Bandit, plugins=[Listens()]),
        alignrl.configure(base, plugins=[Listens()], listener=[]),
    ):
        assert "listener" not in config.tables() and not config.unused


def test_a_components_misspelt_hook_is_named():
    class Deaf(Diary):
        def alignrl_run_finishd(self): ...

    setup = alignrl.Setup(alignrl.configure(task=Bandit, listener=Deaf, plugins=[Listens()]))
    with pytest.raises(alignrl.UserError, match="Did you mean 'alignrl_run_finished'"), setup.started():
        pass
