"""Token ids in, token ids and log-probs out. The sampler knows nothing of chat or rewards."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch import Tensor

from alignrl_text.episode import Ids
from alignrl_text.model.decoders import Decoder, decoding, is_flat
from alignrl_text.model.fast.output_layer import blocks
from alignrl_text.model.language_model import LanguageModel
from alignrl_text.model.sequences import within_budget
from alignrl_text.model.sharding import gathered

# However few its rows, a decoding step takes as long as a pass over this many prompt tokens,
STEP_COST_IN_PROMPT = 100
# or as attending to this many in the cache.
STEP_COST_IN_CACHE = 8192

EndsHere = Callable[[int, Ids], bool]
"""Whether the row with this index ends after these tokens."""


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """What each token was drawn with."""
    finished: bool = False
    """False if the length cap ended it."""


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row and its log-prob, by inverting the softmax's cumulative sum.

    `torch.multinomial` takes far longer.
    """
    tokens, chances = [], []
    for rows in blocks(logits):
        probabilities = logits[rows].softmax(-1, dtype=torch.float32)
        cumulative = probabilities.cumsum(-1)
        total = cumulative[:, -1:]
        point = torch.minimum(uniforms[rows, None] * total, total.nextafter(torch.zeros_like(total)))
        tokens.append(torch.searchsorted(cumulative, point, right=True).clamp_(max=logits.shape[1] - 1))
        chances.append(probabilities.gather(1, tokens[-1]))
    return torch.cat(tokens)[:, 0], torch.cat(chances)[:, 0].log()


@dataclass(frozen=True)
class Sampler:
    """Completes prompts of token ids, and gives the log-probs that it drew with.

    At most about `cache_tokens` tokens are in the cache at once. With `greedy`, each token is the likeliest.
    """

    model: LanguageModel
    stop_ids: Set[int]
    cache_tokens: int
    greedy: bool = False

    @torch.no_grad()
    def sample(self, prompts: Sequence[Ids], uniforms: Tensor, ends_here: EndsHere | None = None) -> list[Sample]:
        """A completion for each prompt, of at most as many tokens as `uniforms` has columns.

        `uniforms[row, step]` decides that token, so a row's text does not depend on how the rows are batched.
        """
        samples, steps = [Sample() for _ in prompts], uniforms.shape[1]
        chunks = self._chunks(prompts, steps)

        def sample_chunks() -> None:
            with gathered(self.model), decoding(self.model, max(map(len, chunks), default=1), steps) as start:
                for rows in chunks:
                    decoder = start([prompts[row] for row in rows])
                    self._complete(decoder, rows, uniforms[rows].to(self.model.device), samples, ends_here)

        self.model(sample_chunks)
        return samples

    def _chunks(self, prompts: Sequence[Ids], steps: int) -> list[list[int]]:
        """The rows to decode together."""
        shortcuts, budget = self.model.shortcuts, self.cache_tokens
        if is_flat(self.model):
            return within_budget([len(prompt) + steps for prompt in prompts], budget)
        if shortcuts.shared_cache:
            sharing = min(Counter(map(tuple, prompts)).values(), default=1)
            return within_budget([len(prompt) / sharing + steps for prompt in prompts], budget, STEP_COST_IN_CACHE)
        sizes, pads = [len(prompt) + steps for prompt in prompts], shortcuts.left_padding or not shortcuts.cache
        return within_budget(sizes, budget, STEP_COST_IN_PROMPT * steps, pads=pads)

    def _next_tokens(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        if self.greedy:
            return logits.argmax(1), torch.zeros_like(uniforms)
        return draw(self.model.softmax.truncated(logits), uniforms)

    def _complete(
        self, decoder: Decoder, rows: list[int], uniforms: Tensor, samples: list[Sample], ends_here: EndsHere | None
    ) -> None:
        steps = uniforms.shape[1]
        for first in range(0, steps, decoder.unread_steps):
            drawn = [self._next_tokens(decoder.logits, uniforms[:, first])]
            for step in range(first + 1, min(first + decoder.unread_steps, steps)):
                decoder.advance(drawn[-1][0])
                drawn.append(self._next_tokens(decoder.logits, uniforms[:, step]))
            ids, logprobs = (torch.stack(columns, 1).tolist() for columns in zip(*drawn, strict=True))
            for row, own_ids, own_logprobs in zip(rows, ids, logprobs, strict=True):
                self._extend(samples[row], row, own_ids, own_logprobs, ends_here)
            going, tokens = [at for at, row in enumerate(rows) if not samples[row].finished], drawn[-1][0]
            if not going or first + len(drawn) == steps:
                return
            if decoder.is_worth_dropping(len(going), len(rows)):
                kept = torch.tensor(going, device=tokens.device)
                decoder.keep(kept)
                rows, tokens, uniforms = [rows[at] for at in going], tokens[kept], uniforms[kept]
            decoder.advance(tokens)

    def _extend(self, sample: Sample, row: int, ids: Ids, logprobs: list[float], ends_here: EndsHere | None) -> None:
        for token, logprob in zip(ids, logprobs, strict=True):
            if sample.finished:
                return
            sample.ids.append(token)
            sample.logprobs.append(logprob)
            sample.finished = token in self.stop_ids or (ends_here is not None and ends_here(row, sample.ids))
