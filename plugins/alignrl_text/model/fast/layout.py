"""Laying sequences out for a forward pass. A completion's last token predicts nothing, so it is never fed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alignrl_text.model.fast.ragged import Spans, has_ragged_attention
from alignrl_text.model.sequences import Sequences, padded, places_of, within_budget
from alignrl_text.prefixes import common_prefix

# Attention pads what the other layers see packed. This bounds that padding, as a multiple of the token budget.
MAX_ATTENTION_PADDING = 4
# One more attention call takes about as long as this many tokens of padding.
BLOCK_COST = 512


@dataclass
class Layout:
    inputs: dict[str, Any]
    """The model's keyword arguments."""
    predicting: Tensor
    """For each completion token, the position that predicts it, as an index into the flattened input."""


@dataclass
class AttentionBlock:
    """Rows of queries, each with the keys it may see, as indices into the packed tokens."""

    queries: Tensor
    keys: Tensor
    mask: Tensor | None
    """None where queries and keys are the same tokens, so that plain causal attention applies."""


@dataclass
class Packing:
    blocks: list[AttentionBlock]
    order: Tensor
    """Where each packed token's result lies among the blocks' padded queries."""
    paths: list[list[int]]
    """For each sequence, where its tokens lie among the packed ones."""


@dataclass
class RaggedPacking:
    """For a kernel that needs no padding. Each text's own tokens are its queries, and its whole path gives its keys."""

    keys: Tensor
    spans: Spans
    paths: list[list[int]]


Text = tuple[list[int], list[int]]
"""The places of the packed tokens that a text brought, and of all that it has."""


def _indices(values: Iterable[int], device: torch.device, dtype: type[np.generic] = np.int64) -> Tensor:
    """As `torch.tensor`, which reads long lists slowly and waits for the device."""
    return torch.from_numpy(np.fromiter(values, dtype)).to(device, non_blocking=device.type == "cuda")


def padded_layout(sequences: Sequences, device: torch.device) -> Layout:
    """A row for each sequence. Padding is on the right, where no causal model can see it."""
    pairs = list(zip(sequences.prompts, sequences.completions, strict=True))
    rows = [[*prompt, *completion[:-1]] for prompt, completion in pairs]
    ids = padded(rows, 0)
    starts = [row * ids.shape[1] + len(prompt) - 1 for row, prompt in enumerate(sequences.prompts)]
    predicting = [start + step for start, (_, done) in zip(starts, pairs, strict=True) for step in range(len(done))]
    inputs = {"input_ids": ids.to(device), "attention_mask": torch.ones_like(ids, device=device), "use_cache": False}
    return Layout(inputs, torch.tensor(predicting, device=device))


def one_row(ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """The model's arguments for packed tokens. transformers takes a 4D mask as ready, and builds no dense one."""
    mask = ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
    return {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": mask, "use_cache": False}


def packed_layout(sequences: Sequences, device: torch.device) -> Layout:
    """One row with no padding, in which a start that texts share (a prompt, a system message) appears once."""
    pairs = zip(sequences.prompts, sequences.completions, strict=True)
    texts = [[*prompt, *completion[:-1]] for prompt, completion in pairs]
    ids: list[int] = []
    positions: list[int] = []
    paths: list[list[int]] = [[] for _ in texts]
    packed: list[Text] = []
    # Texts that bring prompt tokens have far more queries than the rest, so each kind is padded by itself.
    kinds: dict[bool, list[Text]] = {}
    previous: list[int] = []
    path: list[int] = []
    for row in sorted(range(len(texts)), key=texts.__getitem__):  # so that neighbours share the most
        text, prompt_length = texts[row], len(sequences.prompts[row])
        shared = len(common_prefix(previous, text))
        own = list(range(len(ids), len(ids) + len(text) - shared))
        ids += text[shared:]
        positions += range(shared, len(text))
        previous, path = text, path[:shared] + own
        paths[row] = path
        if own:
            packed.append((own, path))
            kinds.setdefault(shared < prompt_length, []).append((own, path))

    position = _indices(positions, device)
    is_ragged = has_ragged_attention(device)
    packing = _ragged(packed, paths, device) if is_ragged else _in_blocks(kinds.values(), paths, position)
    predicting = (path[len(prompt) - 1 :] for path, prompt in zip(paths, sequences.prompts, strict=True))
    inputs = one_row(_indices(ids, device), position) | {"alignrl_packing": packing}
    return Layout(inputs, _indices(chain.from_iterable(predicting), device))


def _ragged(texts: list[Text], paths: list[list[int]], device: torch.device) -> RaggedPacking:
    queries, keys = ([len(places) for places in lists] for lists in zip(*texts, strict=True))
    query_starts, key_starts = (_indices(accumulate(sizes, initial=0), device, np.int32) for sizes in (queries, keys))
    spans = Spans(query_starts, key_starts, max(queries), max(keys))
    return RaggedPacking(_indices(chain.from_iterable(path for _, path in texts), device), spans, paths)


def _in_blocks(kinds: Iterable[list[Text]], paths: list[list[int]], position: Tensor) -> Packing:
    device, blocks, slots = position.device, [], []
    alike = [
        [kind[at] for at in chunk]
        for kind in kinds
        for chunk in within_budget([len(path) for _, path in kind], math.inf, BLOCK_COST)
    ]
    for rows in alike:
        queries, keys = (padded(indices, -1).to(device) for indices in zip(*rows, strict=True))
        slots.append(queries.flatten())
        # A row's keys are in order of position, so its padding lies past every real query's position.
        visible = torch.arange(keys.shape[1], device=device) <= position[queries][:, None, :, None]
        unshared = all(len(own) == len(path) for own, path in rows)
        blocks.append(AttentionBlock(queries.clamp(min=0), keys.clamp(min=0), None if unshared else visible))
    return Packing(blocks, places_of(torch.cat(slots), len(position)), paths)


def micro_batches(sequences: Sequences, budget: int, *, packed: bool) -> list[list[int]]:
    """Row indices in parts of at most about `budget` tokens. A longer sequence gets a part to itself."""
    prompts, completions = sequences.prompts, sequences.completions
    sizes = [len(prompt) + len(completion) for prompt, completion in zip(prompts, completions, strict=True)]
    if not packed:
        return within_budget(sizes, budget)
    families = sorted(sequences.by_prompt().values(), key=lambda rows: -max(sizes[row] for row in rows))
    total = sum(len(prompts[rows[0]]) for rows in families) + sum(map(len, completions))
    even_share = total / math.ceil(total / budget)
    parts: list[list[int]] = []
    tokens = longest = 0
    for rows in families:
        for row in rows:
            tokens_with_row = tokens + (sizes[row] if row == rows[0] else len(completions[row]))
            padding = (len(parts[-1]) + 1) * max(longest, sizes[row]) if parts else math.inf
            if tokens >= even_share or tokens_with_row > budget or padding > MAX_ATTENTION_PADDING * budget:
                parts.append([])
                tokens_with_row, longest = sizes[row], 0
            parts[-1].append(row)
            tokens, longest = tokens_with_row, max(longest, sizes[row])
    return parts
