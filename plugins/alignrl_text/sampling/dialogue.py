"""A conversation between a person and a trained policy."""

from dataclasses import dataclass, field
from typing import NamedTuple

from alignrl import UserError
from alignrl_text.data import Prompt
from alignrl_text.sampling.exported import TextPolicy


class Answer(NamedTuple):
    text: str
    finished: bool
    forgotten: int
    """How many of the oldest exchanges were dropped to make room."""


@dataclass
class Dialogue:
    """A model with no chat template continues one text, in which each message starts a new line."""

    policy: TextPolicy
    max_new_tokens: int
    temperature: float
    system: str | None = None
    """Takes the place of the policy's own system prompt."""
    exchanges: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.system and not self.policy.renderer.chat:
            raise UserError("A system prompt needs a chat template, and this model reads plain text.")

    def answer(self, message: str) -> Answer:
        # A short context is shared with the reply, so that a long cap does not forget everything.
        room = self.policy.context - min(self.max_new_tokens, self.policy.context // 2)
        first = 0
        while first < len(self.exchanges) and self._tokens(self._prompt(message, first)) > room:
            first += 1
        [episode] = self.policy.complete([self._prompt(message, first)], self.max_new_tokens, self.temperature)
        text = self.policy.completer.with_prefill(episode).text if self.policy.renderer.chat else episode.text
        self.exchanges = [*self.exchanges[first:], (message, text)]
        return Answer(text, episode.finished, first)

    def _tokens(self, prompt: Prompt) -> int:
        return len(self.policy.renderer.encode([{"prompt": prompt}])[0])

    def _prompt(self, message: str, first: int) -> Prompt:
        earlier = self.exchanges[first:]
        if not self.policy.renderer.chat:
            return "".join((said + reply).removesuffix("\n") + "\n" for said, reply in earlier) + message
        turns = [("system", self.system)] if self.system else []
        for said, reply in earlier:
            turns += [("user", said), ("assistant", reply)]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", message)]]
