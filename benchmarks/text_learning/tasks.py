"""Unlike text tasks, on which the defaults are tuned and judged. Their prompts are model-written templates.

A task sets only what describes the problem. It sets no option of the algorithm.
"""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import alignrl

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT, EVAL_SAMPLES = 64, 256
Rows = list[dict[str, Any]]


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


PEOPLE = words("Anna Ben Carla David Elena Farid Grace Hugo Ines Jonas Kira Luis Maya Noah Olga Pavel")
CITIES = words("Paris Lima Oslo Cairo Tokyo Dublin Madrid Vienna Boston Sydney Berlin Rome")
THINGS = words("film hotel meal phone book concert laptop museum camera journey game show album course car garden")
FAMILY = set(words("mother father mom dad sister brother son daughter wife husband family parents children kids"))
SUBJECTS = words("rain volcanoes bees trains bread chess rivers magnets owls glass tides maps salt clocks moss kites")


def openings() -> Rows:
    """The first words of a review."""
    starts = ["The", "This", "That", "Our", "My", "Their"]
    ends = ["was", "is", "has", "felt", "turned out"]
    return [{"prompt": " ".join(parts)} for parts in product(starts, THINGS, ends)]


def stories() -> Rows:
    ends = ["went to {} with", "came back from {} and", "was born in {}, where"]
    return [{"prompt": f"{who.title()} {end.format(city.title())}"} for who, city, end in product(PEOPLE, CITIES, ends)]


def records() -> Rows:
    ask = "{} lives in {}. Reply with only a JSON object with the keys name and city."
    pairs = product(map(str.title, PEOPLE), map(str.title, CITIES))
    return [{"prompt": ask.format(name, city), "name": name, "city": city} for name, city in pairs]


def questions() -> Rows:
    asks = ["Tell me about {}.", "What do you know about {}?", "Say something about {}.", "Explain {} to a child."]
    asks += ["Why do people care about {}?", "Give me a fact about {}."]
    return [{"prompt": ask.format(subject)} for ask, subject in product(asks, SUBJECTS + THINGS)]


def sums() -> Rows:
    """From one digit, which the model can do, to five, which it cannot."""
    rng, rows = random.Random(0), {}
    for digits in [1, 2, 3, 5] * 120:
        a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
        prompt = rng.choice(["What is {} + {}?", "Add {} and {}.", "Calculate {} + {}."]).format(a, b)
        rows[prompt] = {"prompt": prompt, "answer": a + b}
    return list(rows.values())


def mentions_family(completions: list[str]) -> list[float]:
    return [float(bool(FAMILY.intersection(words(text)))) for text in completions]


def well_formed(completions: list[str], name: list[str], city: list[str]) -> list[float]:
    """From 0 to 100, with partial credit."""

    def points(text: str, record: dict[str, str]) -> float:
        try:
            exact = json.loads(text) == record
        except ValueError:
            exact = False
        fields = sum(bool(re.search(rf'"{key}":\s*"{value}"', text)) for key, value in record.items())
        return 20 * text.startswith("{") + 10 * text.endswith("}") + 20 * fields + 30 * exact

    return [points(text, {"name": n, "city": c}) for text, n, c in zip(completions, name, city, strict=True)]


def forty_characters(completions: list[str]) -> list[float]:
    return [-abs(len(text) - 40) for text in completions]


def states_the_sum(completions: list[str], answer: list[int]) -> list[float]:
    return [
        float(re.findall(r"\d+", text)[-1:] == [str(right)]) for text, right in zip(completions, answer, strict=True)
    ]


def complaints_model(folder: Path) -> dict[str, str]:
    """A reward model that prefers a complaint to praise, trained once for all runs."""
    if not (folder / "summary.json").exists():
        bad = words("awful dull broken slow overpriced disappointing terrible useless noisy boring poor worse")
        good = words("wonderful lovely excellent quick affordable delightful great useful calm exciting superb better")
        forms = [" {}.", " really {}, and everyone said so.", " {} from start to finish.", " far {} than last year's."]
        rng = random.Random(0)

        def ending(adjectives: list[str]) -> str:
            return rng.choice(forms).format(rng.choice(adjectives))

        pairs = [row | {"chosen": ending(bad), "rejected": ending(good)} for row in openings()]
        task = {"model": "distilbert/distilbert-base-uncased", "data": pairs}
        alignrl.train("reward-model", task=task, iterations=30, out=folder, quiet=True)
    return {"name": "model", "model": str(folder / "model")}


@dataclass(frozen=True)
class Task:
    tuned: bool
    """Whether the defaults were chosen with sight of this task."""
    model: str
    rows: Callable[[], Rows]
    reward: Any
    max_new_tokens: int
    iterations: int

    def config(self, folder: Path) -> dict[str, Any]:
        rows = self.rows()
        random.Random(0).shuffle(rows)
        task = {"model": self.model, "data": rows[HELD_OUT:], "eval_data": rows[:HELD_OUT]}
        return {
            "iterations": self.iterations,
            "task": task | {"max_new_tokens": self.max_new_tokens, "eval_samples": EVAL_SAMPLES},
            "reward": complaints_model(folder / "reward-model") if self.reward is complaints_model else self.reward,
        }


POSITIVE = {
    "name": "classifier",
    "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "label": "POSITIVE",
}
TASKS = {
    "dense": Task(True, GPT2, openings, POSITIVE, 16, 50),
    "sparse": Task(True, GPT2, stories, mentions_family, 12, 50),
    "0-to-100": Task(True, SMOL, records, well_formed, 20, 30),
    "negative": Task(False, SMOL, questions, forty_characters, 20, 30),
    "reward-model": Task(False, GPT2, openings, complaints_model, 16, 50),
    "mixed": Task(False, SMOL, sums, states_the_sum, 16, 30),
}
