"""The tables of "Coming from TRL" agree with the real options, defaults, metrics and errors."""

import re
import tomllib
from functools import cache
from pathlib import Path

import pytest

import alignrl
from alignrl.config.raw import leaves
from alignrl_policy_gradient.other_names import OURS
from alignrl_text import trl_names
from tests.text import tiny

PAGE = (Path(__file__).parents[1] / "docs/from-trl.md").read_text(encoding="utf-8")
RECIPES = ["grpo", "dpo", "sft", "ppo"]
recipes = pytest.mark.parametrize("recipe", RECIPES)


def code(cell):
    return re.findall(r"`([^`]+)`", cell)


def rows(section, table):
    text = PAGE.partition(f"\n## {section}\n")[2].partition("\n## ")[0].partition(f"\n### {table}\n")[2]
    found = [line[2:-2].split(" | ") for line in text.partition("\n### ")[0].splitlines() if line.startswith("| ")]
    assert len(found) > 1
    return found[1:]


def rows_for(recipe, table):
    return rows("Every trainer", table) + rows(recipe.upper(), table)


def configure(recipe, **overrides):
    task = {"model": "model", "data": ["a"]} | overrides.pop("task", {})
    return alignrl.configure(recipe, task=task, **{"reward": "length"} | overrides)


def error(recipe, **overrides):
    with pytest.raises(alignrl.UserError) as raised:
        configure(recipe, **overrides)
    return str(raised.value)


@cache
def components():
    registry = alignrl.Registry()
    return {kind: {entry.name: entry.item for entry in registry.entries(kind)} for kind in registry.kinds}


def assert_options_exist(text, recipe):
    """The task's and the algorithm's must be the recipe's own."""
    own = {"task": "text", "algorithm": recipe}
    for kind, option, value in re.findall(rf"\b({'|'.join(components())})\.(\w+)(?:=([\w-]+))?", text):
        classes = [cls for name, cls in components()[kind].items() if own.get(kind, name) == name]
        if option == "name":
            assert not value or value in components()[kind], text
        else:
            assert any(option in cls.model_fields for cls in classes), text


@recipes
def test_each_of_trls_names_gets_an_error_that_names_what_the_page_does(recipe):
    table = rows_for(recipe, "Options")
    names = [name for theirs, _ in table for name in code(theirs) if name not in alignrl.Settings.model_fields]
    message = error(recipe, **dict.fromkeys(names, 1))
    advice = dict(re.findall(r"(?m)^Unknown option (\w+)\. (.*)", message))
    assert advice.keys() == set(names)
    assert_options_exist(message, recipe)
    for theirs, ours in table:
        assert_options_exist(ours, recipe)
        # Several options at the start of a cell match TRL's one by one.
        leading = code(re.match(r"(`[^`]+`(, )?)*", ours)[0])
        for at, name in enumerate(code(theirs)):
            if ours.startswith("none"):
                assert advice[name].startswith(f"TRL's {name} has no counterpart.")
            elif name in advice:
                option = leading[at if len(leading) > 1 else 0]
                assert re.search(rf"(, use |Did you mean '){re.escape(option)}\b", advice[name]), advice[name]
                assert not option.isidentifier() or option in alignrl.Settings.model_fields


def test_every_translated_name_is_on_the_page():
    tables = [OURS["TRL"], *(table for name, table in vars(trl_names).items() if name.isupper())]
    listed = {name for recipe in RECIPES for theirs, _ in rows_for(recipe, "Options") for name in code(theirs)}
    assert {name for table in tables for names in table for name in names.split()} <= listed


@pytest.mark.parametrize("table", [*components(), "training_args"])
def test_a_name_is_translated_in_any_table(table):
    expected = f"Unknown option {table}.num_generations. For TRL's num_generations, use algorithm.group_size."
    assert expected in error("grpo", **{table: {"num_generations": 8}}).splitlines()


def test_the_error_on_the_page_is_the_real_one(cli):
    status, _, message = cli("train", "grpo", "num_generations=8")
    assert status == 2 and re.search(r"(?m)^Unknown option.*", PAGE)[0] in " ".join(message.split())


def test_the_tasks_own_algorithm_and_a_family_of_names_are_understood():
    with pytest.raises(alignrl.UserError, match=r"(?s)'algorithm\.kl_coef'.*vllm_server_port has no counterpart"):
        alignrl.configure(task="text", kl_coef=0.1, vllm_server_port=1)


def test_a_name_that_is_not_only_trls_is_left_alone_on_other_tasks():
    with pytest.raises(alignrl.UserError, match="Did you mean 'epsilon_end'"):
        alignrl.configure("cartpole-dqn", algorithm={"epsilon": 0.1})


@recipes
def test_the_defaults_are_the_recipes(recipe):
    values = dict(leaves(configure(recipe).tables()))
    for option, _, ours in rows_for(recipe, "Defaults"):
        assert values[code(option)[0]] == tomllib.loads(f"value = {code(ours)[0]}")["value"], option


@recipes
def test_the_metrics_are_logged(recipe, tmp_path):
    tiny.save(tmp_path / "model", tiny.model())
    replies = {"dpo": {"chosen": " w7", "rejected": " w8"}, "sft": {"completion": " w7"}}
    row = {"prompt": "w5 w6"} | replies.get(recipe, {})
    task = {"model": tmp_path / "model", "data": [row], "max_new_tokens": 2, "eval_samples": 2}
    run = alignrl.train(recipe, task=task, reward="length", iterations=1, out=tmp_path / "run", quiet=True)
    assert {name for _, ours in rows(recipe.upper(), "Metrics") for name in code(ours)} <= run.metrics[0].keys()
