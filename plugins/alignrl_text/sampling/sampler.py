"""Sampling completions from a language model."""

from collections import Counter
from collections.abc import Sequence, Set

import torch
from torch import Tensor

from alignrl_text.model.decoders import Decoder, decoding
from alignrl_text.model.fast.output_layer import blocks
from alignrl_text.model.language_model import LanguageModel
from alignrl_text.model.network import Shortcuts
from alignrl_text.model.sequences import Ids, within_budget
from alignrl_text.model.sharding import gathered

# Finished rows ride along until they are this share of the batch, because dropping them copies the cache.
FINISHED_SHARE = 0.125
# However few its rows, a decoding step takes as long as a pass over this many prompt tokens,
STEP_COST_IN_PROMPT = 100
# or as attending to this many in the cache.
STEP_COST_IN_CACHE = 8192

Sampled = tuple[list[list[int]], list[list[float]]]
"""Each row's tokens, and the log-probs that they were drawn with."""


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


def _complete(decoder: Decoder, uniforms: Tensor, stop_ids: Set[int]) -> Sampled:
    completions: list[list[int]] = [[] for _ in uniforms]
    logprobs: list[list[float]] = [[] for _ in uniforms]
    batch = list(range(len(uniforms)))
    unfinished = set(batch)
    for step in range(uniforms.shape[1]):
        tokens, drawn_with = draw(decoder.logits, uniforms[:, step])
        for row, token, logprob in zip(batch, tokens.tolist(), drawn_with.tolist(), strict=True):
            if row in unfinished:
                completions[row].append(token)
                logprobs[row].append(logprob)
                if token in stop_ids:
                    unfinished.remove(row)
        if not unfinished or step + 1 == uniforms.shape[1]:
            break
        if len(unfinished) <= (1 - FINISHED_SHARE) * len(batch):
            kept = torch.tensor([at for at, row in enumerate(batch) if row in unfinished], device=tokens.device)
            decoder.keep(kept)
            batch, tokens, uniforms = [row for row in batch if row in unfinished], tokens[kept], uniforms[kept]
        decoder.advance(tokens)
    return completions, logprobs


def _chunks(prompts: Sequence[Ids], steps: int, budget: int, shortcuts: Shortcuts) -> list[list[int]]:
    """The rows to decode together."""
    if shortcuts.shared_cache:
        sharing = min(Counter(map(tuple, prompts)).values(), default=1)
        return within_budget([len(prompt) / sharing + steps for prompt in prompts], budget, STEP_COST_IN_CACHE)
    pads = shortcuts.left_padding or not shortcuts.cache
    return within_budget([len(prompt) + steps for prompt in prompts], budget, STEP_COST_IN_PROMPT * steps, pads=pads)


def sample_with_logprobs(
    model: LanguageModel, prompts: Sequence[Ids], uniforms: Tensor, stop_ids: Set[int], budget: int
) -> Sampled:
    """A completion for each prompt, ending at a stop id or after as many tokens as `uniforms` has columns.

    `uniforms[row, step]` decides that token, so a row's text does not depend on how the rows are batched.
    At most about `budget` tokens are in the cache at once.
    """
    chunks = _chunks(prompts, uniforms.shape[1], budget, model.shortcuts)

    def sample_chunks() -> dict[int, tuple[list[int], list[float]]]:
        rows: dict[int, tuple[list[int], list[float]]] = {}
        with gathered(model), decoding(model, max(map(len, chunks), default=1)) as start:
            for chunk in chunks:
                found = _complete(start([prompts[row] for row in chunk]), uniforms[chunk].to(model.device), stop_ids)
                rows.update(zip(chunk, zip(*found, strict=True), strict=True))
        return rows

    with torch.no_grad():
        rows = model(sample_chunks)
    return [rows[row][0] for row in range(len(prompts))], [rows[row][1] for row in range(len(prompts))]


def sample(
    model: LanguageModel, prompts: Sequence[Ids], uniforms: Tensor, stop_ids: Set[int], budget: int
) -> list[list[int]]:
    """The tokens alone."""
    return sample_with_logprobs(model, prompts, uniforms, stop_ids, budget)[0]
