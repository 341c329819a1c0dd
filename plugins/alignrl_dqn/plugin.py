"""The hooks through which alignrl finds this plugin."""

from pathlib import Path

import alignrl


@alignrl.hookimpl
def alignrl_algorithms() -> list[type[alignrl.Algorithm]]:
    from alignrl_dqn.algorithm import DQN

    return [DQN]


@alignrl.hookimpl
def alignrl_recipes() -> list[Path]:
    return sorted((Path(__file__).parent / "recipes").glob("*.toml"))


@alignrl.hookimpl
def alignrl_sanity_checks() -> list[alignrl.SanityCheck]:
    from alignrl_dqn.sanity import cartpole_dqn

    return [cartpole_dqn]
