"""A reward from a Python function."""

import inspect
import re
from collections.abc import Mapping
from typing import Annotated, Any

from alignrl import Component, Location, Reward, Shorthand, UserError, load_object, parameters_of


class PythonReward(Reward):
    """Any Python function of `(prompts, completions, **columns)`. It may be `async def`."""

    name = "python"
    extra_arguments = {"trainer_state", "log_metric", "log_extra"}

    function: Annotated[Location, Shorthand()]
    """The function, as `file.py:name` or `package.module:name`."""

    def verify(self, chosen: Mapping[str, Component]) -> None:
        self.call = load_object(self.function) if isinstance(self.function, str) else self.function
        if not callable(self.call):
            raise UserError(f"reward.function must be a function, not {self.call!r:.80}.")
        try:
            parameters = parameters_of(self.call)
        except ValueError:
            raise UserError(f"reward.function must name its arguments, and {self.call!r:.80} does not.") from None
        if not _takes_any_keyword(parameters):
            vars(self)["extra_arguments"] = parameters.keys() & self.extra_arguments

    @property
    def title(self) -> str:
        function = getattr(self.function, "func", self.function)
        return (
            function.rpartition(":")[2]
            if isinstance(function, str)
            else getattr(function, "__name__", type(function).__name__)
        )

    def score(self, prompts: list[Any], completions: list[Any], /, **columns: list[Any]) -> Any:
        """Arguments go by name, and a function gets only those it takes."""
        offered = {**columns, "prompts": prompts, "completions": completions}
        parameters = parameters_of(self.call)
        named = [name for name, one in parameters.items() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        spellings = {re.sub(r"\W+", "_", name): name for name in offered}  # a parameter cannot hold a space
        offered |= {name: offered[spellings[name]] for name in named if name in spellings and name not in offered}
        leading = []
        if len(named) >= 2 and not {*named[:2]} & offered.keys() and _order_is_clear([*parameters.values()]):
            leading, named = [offered.pop("prompts"), offered.pop("completions")], named[2:]
        for name in named:
            if name not in offered and parameters[name].default is inspect.Parameter.empty:
                raise UserError(
                    f"The reward '{self.title}' takes '{name}', which is not one of: {', '.join(spellings)}."
                )
        leading += [offered.pop(n) for n in named if n in offered and parameters[n].kind.name == "POSITIONAL_ONLY"]
        if not _takes_any_keyword(parameters):
            offered = {name: column for name, column in offered.items() if name in named}
        return self.call(*leading, **offered)


def _takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(one.kind == one.VAR_KEYWORD for one in parameters.values())


def _order_is_clear(parameters: list[inspect.Parameter]) -> bool:
    """Whether the first two can only mean the prompts and the completions, as `p, c` and `a, b, /` do."""
    first, second = parameters[:2]
    is_abbreviated = "prompts".startswith(first.name.lstrip("_")) and "completions".startswith(second.name.lstrip("_"))
    is_asked_again = any(one.name in ("prompts", "completions") for one in parameters)
    return not is_asked_again and (second.kind == second.POSITIONAL_ONLY or is_abbreviated)
