import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import alignrl
from alignrl import UserError, configure
from alignrl.config.raw import parse_overrides, to_toml
from alignrl_policy_gradient import GAE, PPO


def resolved(*overrides, source="sentiment"):
    return configure(source, **parse_overrides(overrides))


def test_a_table_is_a_name_a_dict_a_class_or_an_object():
    assert [
        configure("sentiment", advantage=form).advantage.lam for form in ("gae", {"lam": 0.5}, GAE, GAE(lam=0.7))
    ] == [1, 0.5, 1, 0.7]


def test_an_objects_unset_options_take_the_configs_values():
    algorithm = configure("sentiment", algorithm=PPO(epochs=3)).algorithm
    assert (algorithm.epochs, algorithm.learning_rate) == (3, 4e-5)


def test_a_new_name_drops_the_old_components_options():
    assert resolved("reward.name=python", "reward.function=math:sqrt").tables()["reward"] == {
        "name": "python",
        "weight": 1.0,
        "function": "math:sqrt",
    }
    assert resolved("reward.name=classifier").rewards[0].label == "POSITIVE"


def test_a_new_algorithm_resets_its_parts_and_keeps_shared_options(tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(to_toml(resolved("objective.clip=0.7", "value=critic").tables()))
    config = resolved("algorithm.name=grpo", "algorithm.group_size=4", source=file)
    assert (config.algorithm.learning_rate, config.advantage.name, config.objective.clip, config.value) == (
        4e-5,
        "grpo",
        0.2,
        None,
    )


def test_a_components_declared_defaults_yield_to_the_user():
    class Plain(alignrl.Advantage):
        def defaults(self, chosen):
            return {"algorithm": {"whiten": False}}

        def estimate(self, batch):
            return batch.rewards

    assert not configure("sentiment", advantage=Plain).algorithm.whiten
    assert configure("sentiment", advantage=Plain, algorithm={"whiten": True}).algorithm.whiten


def test_rewards_in_a_list_are_overridden_by_index():
    config = resolved("reward.0.weight=2", "reward.1.name=python", "reward.1.function=math:sqrt")
    assert [(reward.name, reward.weight) for reward in config.rewards] == [("classifier", 2), ("python", 1)]
    with pytest.raises(UserError, match=r"reward\.0\.weight"):
        configure(config.tables(), reward={"weight": 3})


def test_paths_are_relative_to_their_file_or_on_the_command_line_to_the_current_folder(tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path / "project"):
        folder.mkdir(exist_ok=True)
        (folder / "rows.jsonl").touch()
        (folder / "mine.py").write_text("def score(completions): ...")
    text = (
        '[task]\nname="text"\nmodel="org/model"\ndata="rows.jsonl"\n[reward]\nname="python"\nfunction="mine.py:score"'
    )
    (tmp_path / "project/run.toml").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    monkeypatch.chdir(tmp_path)
    config = resolved("task.eval_data=rows.jsonl", source="project/run.toml")
    assert (config.task.data, config.task.eval_data) == (
        str(tmp_path / "project/rows.jsonl"),
        str(tmp_path / "rows.jsonl"),
    )
    assert (config.task.model, config.rewards[0].function) == ("org/model", f"{tmp_path}/project/mine.py:score")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.learning_rat=1", "Did you mean 'learning_rate'"),
        ("learning_rate=1", "Did you mean 'algorithm.learning_rate'"),
        ("iteratons=1", "Did you mean 'iterations'"),
        ("objective.name=ppo-clp", "Did you mean 'ppo-clip'"),
        ("advantage.lam=2", "advantage.lam cannot be 2.*less than or equal to 1"),
        ("algorithm.learning_rate=nan", "finite"),
        ("algorithm.epochs=1.5", "integer"),
        ("precision=fp16", "'fp32' or 'bf16'"),
        ("algorithm.group_size=5", "multiple of group_size"),
        ("algorithm.minibatches=65", "64 groups"),
        ("advantage=grpo algorithm.group_size=1", "needs groups"),
        ("value=mlp", "needs observations as vectors"),
        ("task=3", "task must be a name"),
        ("seed", "key=value"),
        ("reward.3.weight=1", "no reward.3"),
    ],
)
def test_a_wrong_option_is_named(override, message):
    with pytest.raises(UserError, match=message):
        resolved(*override.split())


@pytest.mark.parametrize("depth", [100, 5000])
@pytest.mark.parametrize(
    "line", [lambda n: "x=" + "[" * n + "]" * n, lambda n: "x=" + "{x=" * n + "1" + "}" * n, lambda n: "x." * n + "x=1"]
)
def test_deep_nesting_is_named(tmp_path, line, depth):
    (tmp_path / "deep.toml").write_text(line(depth))
    for attempt in (lambda: configure(tmp_path / "deep.toml"), lambda: resolved(line(depth))):
        with pytest.raises(UserError, match="levels deep"):
            attempt()


def test_a_value_that_holds_itself_is_named():
    loop = {}
    loop["again"] = loop
    with pytest.raises(UserError, match=r"task\.env_kwargs.* levels deep"):
        configure("cartpole-ppo", task={"env_kwargs": loop})


def test_the_written_config_resolves_to_itself():
    tables = resolved("algorithm.max_grad_norm=none", "task.columns.prompt=question").tables()
    again = configure(tomllib.loads(to_toml(tables)))
    assert again.tables() == tables and again.algorithm.max_grad_norm is None


@given(st.text(st.characters(categories=["L"]), min_size=6))
def test_an_override_that_is_not_toml_stays_text(word):
    assert parse_overrides([f"reward.label={word}={word}"]) == {"reward": {"label": f"{word}={word}"}}


def test_a_linked_file_keeps_its_extension_and_a_split_keeps_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blob").touch()
    (tmp_path / "rows.jsonl").symlink_to("blob")
    (tmp_path / "saved").mkdir()
    task = resolved("task.data=rows.jsonl", "task.eval_data=saved::test").task
    assert (task.data, task.eval_data) == (f"{tmp_path}/rows.jsonl", f"{tmp_path}/saved::test")
    assert resolved("task.data=openai/gsm8k:main:test").task.data == "openai/gsm8k:main:test"
