"""The interface of a reward for text."""

from abc import abstractmethod
from collections.abc import Awaitable, Mapping, Sequence, Set
from typing import Any, ClassVar

from alignrl.interfaces.component import Component
from alignrl.interfaces.needs import Need

Result = Sequence[float | Mapping[str, Any] | None] | Mapping[str, Sequence[Any]]


class Reward(Component):
    """How good is this text? A run's rewards are summed by weight."""

    kind = "reward"
    standalone = True
    needs: ClassVar[Set[str]] = {Need.TEXT}
    extra_arguments: ClassVar[Set[str]] = frozenset()
    """Which of `trainer_state`, `log_metric` and `log_extra` its `score` gets beside the columns."""
    none_is_failure: ClassVar[bool] = False
    """True if a score of None takes the sample out of the loss, whatever the other rewards gave it."""
    sends_requests: ClassVar[bool] = False
    """True if it must never be called again to find the sample that broke it. A run sets it if it sees a request."""

    weight: float = 1.0
    """This reward's factor in the sum."""

    @abstractmethod
    def score(self, prompts: list[Any], completions: list[Any], /, **columns: list[Any]) -> Result | Awaitable[Result]:
        """One number for each completion, or None where this reward does not apply. It may be `async def`.

        Plain rows arrive as strings and conversational ones as message lists. `columns` holds the rows'
        other columns and `completion_ids`. A dict of such lists, or a list of dicts, gives the score in named parts.
        """

    def check_prompts(self, prompts: Sequence[Any], max_new_tokens: int) -> None:
        """Raise `UserError`, before training, if some prompt could not be scored."""

    @property
    def title(self) -> str:
        """What messages and metrics call this reward."""
        return self.name
