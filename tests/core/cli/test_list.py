"""`alignrl list` shows the values that a recipe really gets."""

import json

import pytest

import alignrl
from alignrl.config.raw import parse_overrides

STAND_INS = {"task.model": "any", "task.data": '["a"]', "reward.name": "length"}


def listed(cli, kind, name, *more):
    [item] = [item for item in json.loads(cli("list", name, "--json", *more)[1]) if item["kind"] == kind]
    return item


@pytest.mark.parametrize("recipe", ["cartpole-ppo", "cartpole-dqn", "cliff-walking", "toy", "chat", "grpo", "sft"])
def test_a_recipes_values_are_those_of_its_run(recipe, cli):
    values = listed(cli, "recipe", recipe)["values"]
    given = [f"{one['name']}={STAND_INS[one['name']]}" for one in values if one["source"] == "required"]
    config = alignrl.configure(recipe, **parse_overrides([*given, *(["reward.name=length"] * (recipe == "grpo"))]))
    shown = {one["name"]: one["value"] for one in values}
    for kind in config.components().keys() & {"algorithm", "advantage", "objective", "value", "optimizer"}:
        for option, value in config.components()[kind].options().items():
            assert shown[f"{kind}.{option}"] == ("none" if value is None else value)


def test_a_replaced_default_is_shown_with_its_source(cli):
    text = cli("list", "grpo")[1]
    assert "algorithm.group_size = 8  [algorithm grpo]" in text and "task.model  [required]" in text
    assert "\n      8 from algorithm grpo, in " in text
    [lam] = listed(cli, "advantage", "gae")["options"]
    [on_text] = [one for one in lam["replaced"] if "sentiment" in one["recipes"]]
    assert (lam["default"], on_text["value"], on_text["source"]) == (0.95, 1, "task text")


def test_a_recipe_that_does_not_resolve_is_listed_with_the_reason(cli, tmp_path):
    (tmp_path / "odd.toml").write_text('[task]\nname = "absent"')
    (file := tmp_path / "odd.py").write_text(
        "import pathlib\ndef alignrl_recipes(): return [pathlib.Path(__file__).with_suffix('.toml')]"
    )
    status, text, _ = cli("list", "odd", "--plugin", file)
    assert status == 0 and "There is no task 'absent'" in text
    assert listed(cli, "recipe", "toy", "--plugin", file)["values"]
