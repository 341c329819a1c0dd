"""Which rows a run trains on, and which it holds out."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from alignrl import UserError, describe
from alignrl_text.data import Prompt, Row, selected
from alignrl_text.data.conversations import is_transcript

Hashes = NDArray[np.float64]
"""Numbers in [0, 1), each fixed by some text."""

MIN_HELD_OUT = 8
MOST_BRANCHES = 32
"""An opening that goes on in more ways than this is no conversation, but a greeting or a list of examples."""
TRAINED_FILE = "alignrl_trained_prompts.npy"
NO_HASHES: Hashes = np.empty(0)
_TRANSCRIPT_REPLY = re.compile(r"(?<=\nAssistant:).*?(?=\n(?:Human|User):|\Z)", re.DOTALL)


@dataclass
class Split:
    train: Sequence[Row]
    held_out: Sequence[Row]
    """The rows to evaluate on, in an order that mixes them."""
    description: str
    """What `held_out` is, in words, for the summary."""
    trained: Hashes
    """The prompts and conversations in `train`, and those that the starting model was trained on."""
    holds_out: bool = True
    """False where `held_out` is only the training rows again."""
    overlap: int = 0
    """How many rows of `task.eval_data` have a prompt in `trained`."""


def split_rows(
    rows: Sequence[Row],
    eval_rows: Sequence[Row] | None,
    share: float,
    *,
    uncut: Sequence[Row] | None = None,
    by_conversation: bool = True,
    trained: Hashes = NO_HASHES,
) -> Split:
    """Hold rows out by a hash, so that no seed, order, repeat or stage can put a conversation on both sides.

    `uncut` is the rows as they were before any was truncated. Nothing in `trained` is held out.
    """
    if not by_conversation:
        prompts = groups = row_hashes(rows)[0]
    elif uncut is None or uncut is rows:
        prompts, groups = row_hashes(rows)
    else:
        prompts, groups = row_hashes(rows)[0], row_hashes(uncut)[1]

    def trained_with(chosen: NDArray[np.bool_] | slice) -> Hashes:
        return np.unique(np.concatenate([trained, prompts[chosen], groups[chosen]]))

    if eval_rows is not None:
        given, everything = row_hashes(eval_rows)[0], trained_with(slice(None))
        mixed = selected(eval_rows, np.argsort(given, kind="stable"))
        return Split(rows, mixed, "task.eval_data", everything, overlap=int(np.isin(given, everything).sum()))

    def is_enough(held: NDArray[np.bool_]) -> bool:
        return len(np.unique(groups[held])) >= MIN_HELD_OUT and not held.all()

    order, drawn = np.argsort(prompts, kind="stable"), groups < share
    seen = trained_with(~drawn)
    held = drawn & ~np.isin(groups, groups[drawn & (np.isin(prompts, seen) | np.isin(groups, seen))])
    if is_enough(held):
        train, held_out = selected(rows, np.flatnonzero(~held)), selected(rows, order[held[order]])
        return Split(train, held_out, "held-out prompts", trained_with(~held))
    why = "there are too few to hold any out" if share else "task.eval_share is 0"
    why = "the model was trained on too many of the others" if is_enough(drawn) else why
    mixed = selected(rows, order)
    return Split(rows, mixed, f"the training prompts, because {why}", trained_with(slice(None)), holds_out=False)


def row_hashes(rows: Sequence[Row]) -> tuple[Hashes, Hashes]:
    """For each row, a hash of its prompt and a hash of its conversation. With one turn they are the same.

    A conversation goes by its opening, so the rows for each of its turns stay together. A row with no prompt goes by
    its other text.
    """
    prompts, chains = np.empty(len(rows)), {}
    for at, row in enumerate(rows):
        source = row["prompt"]
        if not (words := _words(source)):
            words = _words(source := row.get("chosen") or row.get("completion") or "")
        prompts[at] = _hash(words) / 2**64
        if (questions := _questions(source)) and questions != [words]:
            chains[at] = list(accumulate(questions, lambda seed, text: _hash(text, seed), initial=0))[1:]
    branches = defaultdict(set)
    for chain in chains.values():
        for start, longer in pairwise(chain):
            branches[start].add(longer)
    groups = prompts.copy()
    for at, chain in chains.items():
        own = [longer for start, longer in pairwise(chain) if len(branches[start]) > MOST_BRANCHES]
        groups[at] = (own[-1] if own else chain[0]) / 2**64
    return prompts, groups


def _hash(text: str, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"), seed)


def _words(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(turn["content"] for turn in prompt)


def _questions(prompt: Prompt) -> list[str]:
    """A conversation up to the user's first turn, and then each later turn of the user."""
    if isinstance(prompt, str):
        return [*filter(None, _TRANSCRIPT_REPLY.split(prompt))] if is_transcript(prompt) else []
    asked = [at for at, turn in enumerate(prompt) if turn["role"] == "user"]
    return [_words(prompt[: asked[0] + 1]), *(prompt[at]["content"] for at in asked[1:])] if asked else []


def save_trained(trained: Hashes, folder: Path) -> None:
    """Keep beside a model what it was trained on, so that no later stage or evaluation calls that held out."""
    np.save(folder / TRAINED_FILE, trained)


def load_trained(model: str | Path) -> Hashes:
    """What `save_trained` kept, if the model is a folder that has it."""
    path = Path(model, TRAINED_FILE)
    try:
        return np.load(path) if model and path.is_file() else NO_HASHES
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read {path}, which lists the model's training prompts: {describe(error)}") from error
