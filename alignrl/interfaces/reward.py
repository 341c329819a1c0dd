"""The interface of a reward for text."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence, Set
from typing import Any, ClassVar

from alignrl.interfaces.component import Component
from alignrl.interfaces.needs import Need


class Reward(Component):
    """How good is this text? A run's rewards are summed by weight."""

    kind = "reward"
    standalone = True
    needs: ClassVar[Set[str]] = {Need.TEXT}

    weight: float = 1.0
    """This reward's factor in the sum."""

    @abstractmethod
    def score(self, prompts: list[Any], completions: list[Any], /, **columns: list[Any]) -> Sequence[float | None]:
        """One number for each completion, or None where this reward does not apply.

        Plain rows arrive as strings and conversational ones as message lists. `columns` holds the rows'
        other columns and `completion_ids`.
        """

    def check_prompts(self, prompts: Sequence[Any], max_new_tokens: int) -> None:
        """Raise `UserError`, before training, if some prompt could not be scored."""

    @property
    def title(self) -> str:
        """What messages and metrics call this reward."""
        return self.name
