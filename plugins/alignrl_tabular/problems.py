"""Turning the `env` option of the `mdp` task into a model, where it has one."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
from pydantic import ValidationError, validate_call

from alignrl import UserError, suggest
from alignrl_gym import AnyEnv, env_factory, imported
from alignrl_tabular import grids, textbook
from alignrl_tabular.gymnasium_tables import from_gymnasium, why_no_table
from alignrl_tabular.mazes import maze
from alignrl_tabular.mdp import MDP
from alignrl_tabular.sampling import MDPEnv

DEFAULT_GAMMA = 0.99

PROBLEMS: dict[str, Callable[..., MDP]] = {
    "gridworld": grids.gridworld,
    "small-gridworld": grids.small_gridworld,
    "windy-gridworld": grids.windy_gridworld,
    "cliff-walking": grids.cliff_walking,
    "car-rental": textbook.car_rental,
    "gambler": textbook.gambler,
    "blackjack": textbook.blackjack,
    "random-walk": textbook.random_walk,
    "maximization-bias": textbook.maximization_bias,
    "maze": maze,
}


def problem(name: str, /, **options: Any) -> MDP:
    """A built-in problem by name, such as `problem("gambler", heads=0.25)`."""
    if name not in PROBLEMS:
        raise UserError(f"There is no built-in problem '{name}'. {suggest(name, PROBLEMS)}")
    known = inspect.signature(PROBLEMS[name]).parameters
    for key in options.keys() - known.keys():
        raise UserError(f"The problem '{name}' has no option '{key}'. {suggest(key, known)}")
    try:
        return validate_call(PROBLEMS[name])(**options)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{first['loc'][0]} cannot be {first['input']!r:.80} in '{name}'. {first['msg']}.") from None


def open_problem(env: Any, kwargs: Mapping[str, Any], gamma: float | None, max_steps: int | None) -> MDP | AnyEnv:
    """The MDP that `env` names, holds or makes; or if it has no model, one copy of the environment."""
    options = dict(kwargs) if gamma is None else {**kwargs, "gamma": gamma}
    if isinstance(env, str) and env.lower().endswith(".txt"):
        try:
            return problem("maze", **options | {"text": Path(env).read_text(encoding="utf-8-sig")})
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read the maze {env}: {error}") from None
    if isinstance(env, str) and env in PROBLEMS:
        return problem(env, **options)
    made = _made(env, kwargs, max_steps)
    if isinstance(made, MDPEnv):
        mdp = copy.copy(made.mdp)
        mdp.gamma = mdp.gamma if gamma is None else gamma
        return mdp
    if why_no_table(made):
        return made
    assert isinstance(made, gym.Env)
    with closing(made):
        return from_gymnasium(made, DEFAULT_GAMMA if gamma is None else gamma)


def _made(env: Any, kwargs: Mapping[str, Any], max_steps: int | None) -> AnyEnv:
    """`env_factory`, extended to MDPs and to the functions that return one."""
    source = imported(env)
    if isinstance(source, MDP):
        if kwargs:
            raise UserError("task.env_kwargs cannot change an MDP that is already made.")
        return MDPEnv(source)

    @functools.wraps(source, updated=())
    def make(**arguments: Any) -> Any:
        made = source(**arguments)
        return MDPEnv(made) if isinstance(made, MDP) else made

    try:
        return env_factory(make if callable(source) else source, kwargs, max_steps)()
    except UserError as error:
        if isinstance(error.__cause__, gym.error.UnregisteredEnv):
            raise UserError(f"There is no problem '{env}'. {suggest(env, [*PROBLEMS, *gym.registry])}") from None
        raise
