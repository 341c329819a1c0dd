"""What a preview shows of supervised rows."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from alignrl import Preview, Problem
from alignrl_text.sampling.preview import as_read, spread_of_lengths
from alignrl_text.supervised.examples import Example, episodes_of

SHOWN_ROWS, SHOWN_TURNS = 2, 3
MANY_ROWS = 0.2
"""Losing or cutting this share of the rows changes what is learned."""
LOPSIDED, FEWEST_PAIRS = 0.9, 20
"""If length ranks this share of the pairs, a model can fit them without reading them."""


def show_rows(examples: Sequence[Example], columns: Sequence[str], tokenizer: Any, preview: Preview) -> None:
    heading = "Rows, as the model reads them"
    for number, example in enumerate(examples[:SHOWN_ROWS], 1):
        for column, episode in zip(columns, example, strict=True):
            preview.show(heading, f"row {number}" + (f", {column}" if len(columns) > 1 else ""))
            for turn in episode.turns[:SHOWN_TURNS]:
                if turn.observation_ids:
                    preview.show(heading, f"  reads       {as_read(tokenizer, turn.observation_ids)}")
                preview.show(heading, f"  trained on  {as_read(tokenizer, turn.action_ids)}")
            if len(episode.turns) > SHOWN_TURNS:
                preview.show(heading, f"  and on {len(episode.turns) - SHOWN_TURNS} more replies")
    episodes = episodes_of(examples)
    trained = preview.figures["trained_tokens"] = sum(episode.length for episode in episodes)
    total = trained + sum(len(turn.observation_ids) for episode in episodes for turn in episode.turns)
    preview.show(
        "Lengths",
        f"The {len(examples):,} training rows have {spread_of_lengths([one.context_length for one in episodes])}.",
        f"{trained:,} of their {total:,} tokens ({trained / total:.0%}) are trained on.",
    )


def judge_losses(kept: int, truncated: int, left_out: Mapping[str, int], preview: Preview) -> None:
    """`left_out` counts rows by the words that say why."""
    lost = sum(left_out.values())
    cut = preview.figures["cut"] = truncated / kept
    preview.show("Lengths", f"The length limit cut {cut:.0%} of the rows.")
    options = ("algorithm.max_tokens", "task.long_prompts", "task.data")
    if cut > MANY_ROWS:
        text = f"{cut:.0%} of the rows were cut to fit, so the model learns from texts that lack their start or end."
        preview.add(Problem("rows cut", text, options))
    if lost:
        causes = ", and ".join(f"{count:,} {why}" for why, count in left_out.items() if count)
        text = f"{lost / (lost + kept):.0%} of the rows are left out: {causes}."
        preview.show("Lengths", text)
        if lost > MANY_ROWS * (lost + kept):
            preview.add(Problem("rows left out", text, options[::-1]))


def judge_pairs(pairs: Sequence[Example], preview: Preview) -> None:
    longer = preview.figures["chosen_longer"] = fmean(chosen.length > rejected.length for chosen, rejected in pairs)
    shorter = fmean(chosen.length < rejected.length for chosen, rejected in pairs)
    preview.show("Lengths", f"The chosen side is longer in {longer:.0%} of the pairs, and shorter in {shorter:.0%}.")
    if len(pairs) >= FEWEST_PAIRS and max(longer, shorter) >= LOPSIDED:
        text = (
            f"The chosen side is the {'longer' if longer > shorter else 'shorter'} in {max(longer, shorter):.0%} of "
            "the pairs, so the model may learn only length. Add pairs that go the other way."
        )
        preview.add(Problem("length decides", text, ("task.data",)))
