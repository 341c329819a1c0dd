"""Token ids in, token ids and log-probs out. The sampler knows nothing of chat or rewards."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch import Tensor

from alignrl_text.episode import Ids
from alignrl_text.model.decoders import Decoder, decoding
from alignrl_text.model.fast.output_layer import blocks
from alignrl_text.model.language_model import LanguageModel
from alignrl_text.model.sequences import within_budget
from alignrl_text.model.sharding import gathered

# Finished rows ride along until they are this share of the batch, because dropping them copies the cache.
FINISHED_SHARE = 0.125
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
        samples, chunks = [Sample() for _ in prompts], self._chunks(prompts, uniforms.shape[1])

        def sample_chunks() -> None:
            with gathered(self.model), decoding(self.model, max(map(len, chunks), default=1)) as start:
                for rows in chunks:
                    decoder = start([prompts[row] for row in rows])
                    self._complete(decoder, rows, uniforms[rows].to(self.model.device), samples, ends_here)

        self.model(sample_chunks)
        return samples

    def _chunks(self, prompts: Sequence[Ids], steps: int) -> list[list[int]]:
        """The rows to decode together."""
        shortcuts, budget = self.model.shortcuts, self.cache_tokens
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
        for step in range(uniforms.shape[1]):
            tokens, logprobs = self._next_tokens(decoder.logits, uniforms[:, step])
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                if not (sample := samples[row]).finished:
                    sample.ids.append(token)
                    sample.logprobs.append(logprob)
                    sample.finished = token in self.stop_ids or (ends_here is not None and ends_here(row, sample.ids))
            going = [at for at, row in enumerate(rows) if not samples[row].finished]
            if not going or step + 1 == uniforms.shape[1]:
                return
            if len(going) <= (1 - FINISHED_SHARE) * len(rows):
                kept = torch.tensor(going, device=tokens.device)
                decoder.keep(kept)
                rows, tokens, uniforms = [rows[at] for at in going], tokens[kept], uniforms[kept]
            decoder.advance(tokens)
