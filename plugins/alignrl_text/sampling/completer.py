"""Rows in, episodes of one turn out: the renderer and the sampler, joined."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from alignrl_text.chat import Renderer
from alignrl_text.data import Row
from alignrl_text.episode import Episode, Ids, Turn
from alignrl_text.sampling.sampler import Sampler

SPARE_TOKENS = 4
"""A stop string is looked for in a token for each of its bytes and this many more, which may decode to nothing."""


@dataclass(frozen=True)
class Completer:
    """`stop` and `keep_markers` are the text task's options."""

    renderer: Renderer
    stop: Sequence[str] = ()
    keep_markers: bool = True

    def complete(self, sampler: Sampler, rows: Sequence[Row], groups: Sequence[int], uniforms: Tensor) -> list[Episode]:
        """An episode for each row, with no reward yet."""
        renderer, prompts = self.renderer, self.renderer.encode(rows)
        window = max((len(text.encode(errors="replace")) for text in self.stop), default=0) + SPARE_TOKENS

        def has_stop_string(at: int, ids: Ids) -> bool:
            ending = renderer.decode(rows[at]["prompt"], prompts[at], ids[-window:])
            return any(text in ending for text in self.stop)

        episodes = []
        samples = sampler.sample(prompts, uniforms, has_stop_string if self.stop else None)
        for row, group, prompt_ids, sample in zip(rows, groups, prompts, samples, strict=True):
            prompt, words = row["prompt"], sample.ids[:-1] if sample.ids[-1] in sampler.stop_ids else sample.ids
            text = self._up_to_stop(renderer.decode(prompt, prompt_ids, words, keep_markers=self.keep_markers))
            turn = Turn(prompt_ids, sample.ids, sample.logprobs)
            episodes.append(Episode(row, group, (turn,), sample.finished, text))
        return episodes

    def with_prefill(self, episode: Episode) -> Episode:
        """The episode as rewards read it: what its prompt had begun of the reply has moved into its text."""
        if not self.keep_markers:
            return episode
        prompt, text = self.renderer.with_prefill(episode.row["prompt"], episode.turns[0].observation_ids, episode.text)
        return replace(episode, row={**episode.row, "prompt": prompt}, text=text)

    def _up_to_stop(self, text: str) -> str:
        """The last token may run on past the stop string."""
        return text[: min((text.index(stop) + len(stop) for stop in self.stop if stop in text), default=len(text))]
