"""Defaults resolve in one order, and each value knows its source."""

import pytest

import alignrl
from alignrl import configure
from alignrl.config.raw import leaves, to_toml
from alignrl_policy_gradient import GAE, GRPO, PPO, PolicyGradient
from tests.bandit import Bandit

TEXT = {"task": {"name": "text", "model": "any", "data": ["a"]}, "reward": "length"}
WANTED = {"group_size": 16, "aggregation": "token-mean", "learning_rate": 1e-6}


class ByMethod(PolicyGradient):
    def defaults(self, chosen):
        return {"advantage": "grpo", "objective": "gspo", "algorithm": WANTED}


class ByFields(GRPO):
    group_size: int = 16
    aggregation: str = "token-mean"
    learning_rate: float = 1e-6


class ByBoth(ByFields):
    def defaults(self, chosen):
        return super().defaults(chosen) | {"objective": "gspo"}


@pytest.mark.parametrize("preset", [ByMethod, ByFields, ByBoth])
def test_a_preset_wins_over_the_parts_that_it_chose_and_over_the_task(preset):
    algorithm = configure(TEXT, algorithm=preset).algorithm
    assert {name: getattr(algorithm, name) for name in WANTED} == WANTED
    assert not algorithm.whiten and algorithm.normalize_loss  # from the advantage, and from the task


def test_a_subclasss_defaults_win_over_the_fields_that_it_inherits():
    class Larger(ByFields):
        def defaults(self, chosen):
            return super().defaults(chosen) | {"algorithm": {"group_size": 32}}

    assert configure(TEXT, algorithm=Larger).algorithm.group_size == 32


def test_each_source_yields_to_the_one_above_it(tmp_path):
    names = ["a", "b", "c", "d", "e", "f", "g"]

    def says(source, since):
        return {"algorithm": dict.fromkeys(names[since:], source)}

    class Task(Bandit):
        name = "low"

        def defaults(self, chosen):
            return super().defaults(chosen) | says("task low", 1)

    class Chosen(GAE):
        name = "chosen"

        def defaults(self, chosen):
            return says("advantage chosen", 2)

    class Preset(PolicyGradient):
        name = "preset"
        __annotations__ = dict.fromkeys(names, str)
        a = b = c = d = e = f = g = "default"

        def defaults(self, chosen):
            return {"advantage": Chosen} | says("algorithm preset", 3)

    class Named(alignrl.Objective):
        name = "named"

        def defaults(self, chosen):
            return says("objective named", 4)

        def loss(self, batch, policy): ...

    class Recipes:
        def alignrl_recipes(self):
            (tmp_path / "mine.toml").write_text(to_toml(says("recipe", 5)))
            return [tmp_path / "mine.toml"]

    user = {"name": Preset} | says("user", 6)["algorithm"]
    config = configure("mine", plugins=[Recipes()], task=Task, objective=Named, algorithm=user)
    order = ["default", "task low", "advantage chosen", "algorithm preset", "objective named", "recipe", "user"]
    assert [getattr(config.algorithm, name) for name in names] == order
    assert [config.sources[f"algorithm.{name}"] for name in names] == order


def test_a_tasks_default_holds_for_a_subclass_but_not_for_a_stranger():
    class Child(GAE):
        name = "child"

    class Decided(GAE):
        lam: float = 0.5

    class Stranger(alignrl.Advantage):
        lam: float = 0.25

        def estimate(self, batch): ...

    assert [configure(TEXT, advantage=cls).advantage.lam for cls in (Child, Decided, Stranger)] == [1, 0.5, 0.25]


def test_a_subclass_of_sft_keeps_its_rate_with_lora():
    class Gentle(alignrl.Registry().find("algorithm", "sft")):
        learning_rate: float = 1e-6

    rates = [configure(TEXT, task={"lora": 2}, algorithm=one).algorithm.learning_rate for one in ("sft", Gentle)]
    assert rates == [3e-4, 1e-6]


def test_a_named_part_may_replace_one_that_the_preset_chose():
    class Picky(alignrl.Objective):
        def defaults(self, chosen):
            return {"advantage": "rloo"}

        def loss(self, batch, policy): ...

    config = configure(TEXT, algorithm=PPO, objective=Picky)
    assert (config.advantage.name, config.algorithm.group_size, config.value) == ("rloo", 4, None)


@pytest.mark.parametrize("recipe", ["sentiment", "chat", "toy", "cartpole-dqn"])
def test_every_value_has_a_source_and_only_the_overrides_are_the_users(recipe):
    config = configure(recipe, seed=3, algorithm={"batch_size": 64})
    assert {key for key, source in config.sources.items() if source == "user"} == {"seed", "algorithm.batch_size"}
    tables = config.tables()
    if isinstance(tables.get("reward"), list):
        tables["reward"] = dict(enumerate(tables["reward"]))
    assert {key for key, _ in leaves(tables)} <= config.sources.keys()


def test_an_override_of_one_reward_is_the_users():
    sources = configure("chat", reward={"1": {"weight": 2}}).sources
    assert [sources[f"reward.{index}.weight"] for index in range(3)] == ["default", "user", "recipe"]
