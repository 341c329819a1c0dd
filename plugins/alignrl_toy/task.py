"""The toy task. It inherits the real sampler and scorer, and adds an exact evaluation."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from alignrl import Component, Metrics, Need, Processes, Setup, UserError
from alignrl_text import Episode, Progress, Sequences, TextTask, Turn, with_rewards
from alignrl_toy.language import END, PROMPTS, WORDS, make_model, make_tokenizer
from alignrl_toy.optimum import every_completion, expected, objective, optimal_logprobs


class ToyTask(TextTask):
    """A small transformer reviews a film in a language of seven words. The best policy is known exactly."""

    name = "toy"
    threads = 1
    headline_metrics: ClassVar[Sequence[str]] = ("optimality",)
    metric_labels = {"optimality": "share of the gap to the optimum that is closed"}

    # Options of the text task that are fixed here. A `ClassVar` is not an option.
    model: ClassVar[Any] = None  # type: ignore[misc]
    tokenizer: ClassVar[Any] = None  # type: ignore[misc]
    data: ClassVar[Any] = PROMPTS  # type: ignore[misc]
    eval_data: ClassVar[Any] = None  # type: ignore[misc]

    max_new_tokens: Annotated[int, Field(ge=1, le=5)] = 4
    """The most tokens in a completion. Each one more makes seven times as many completions to list."""

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        """Config for whatever the user leaves unset. Options that the chosen algorithm lacks are ignored."""
        rate = {"learning_rate": 5e-3, "schedule": "linear", "decay_iterations": 120}
        loop = {"batch_size": 128, "epochs": 2, "kl_coef": 0.2, "normalize_loss": True, **rate}
        return {"iterations": 120, "precision": "fp32", "reward": "toy", "value": "critic", "algorithm": loop}

    def verify(self, chosen: Mapping[str, Component]) -> None:
        if Need.ROLLOUTS not in chosen["algorithm"].needed():
            raise UserError(f"The toy task has only prompts, and '{chosen['algorithm'].name}' does not sample.")
        super().verify(chosen)

    def setup(self, run: Setup) -> None:
        vars(self).update(model=make_model(), tokenizer=make_tokenizer())
        super().setup(run)

    @cached_property
    def episodes(self) -> list[Episode]:
        """Each prompt with each of its possible completions, and what the run's rewards say of them."""
        completions = every_completion(len(WORDS), WORDS.index(END), self.max_new_tokens)
        rows, episodes = [{"prompt": prompt} for prompt in PROMPTS], list[Episode]()
        for row, prompt_ids in zip(rows, self.corpus.renderer.encode(rows), strict=True):
            for ids in completions:
                words = [WORDS[token] for token in ids]
                text = "".join(f" {word}" for word in words if word != END)
                episodes.append(Episode(row, len(episodes), (Turn(prompt_ids, ids),), END in words, text))
        progress = Progress.of(self.run, None, len(PROMPTS))
        return with_rewards(episodes, self.run.rewards, Processes(), progress)  # each process lists them all

    @cached_property
    def everything(self) -> Sequences:
        return Sequences.of_turns(episode.turns for episode in self.episodes)

    @cached_property
    def rewards(self) -> Tensor:
        """`[prompts, completions]`, with NaN where no reward applies."""
        scores = [torch.nan if episode.reward is None else episode.reward for episode in self.episodes]
        return torch.tensor(scores, dtype=torch.float64).view(len(PROMPTS), -1)

    @cached_property
    def start_logprobs(self) -> Tensor:
        return self._logprobs(self.policy.reference_logprobs)

    def current_logprobs(self) -> Tensor:
        """`[prompts, completions]`: the log-probability of each of `everything`."""
        return self._logprobs(lambda sequences: self.policy.score(sequences).logprobs)

    @torch.no_grad()
    def _logprobs(self, score: Callable[[Sequences], Tensor]) -> Tensor:
        sums = torch.zeros(len(self.everything), dtype=torch.float64)
        for rows in self.policy.micro_batches(self.everything):
            sums[rows] = score(self.everything.select(rows)).cpu().double().sum(1)
        return sums.view(len(PROMPTS), -1)

    def evaluation_size(self) -> int:
        return self.eval_samples + len(self.episodes)

    def evaluate(self) -> Metrics:
        """`optimality` is the share of the gap between the start's objective and the optimum that is now closed."""
        sampled = super().evaluate()
        if self.rewards.isnan().any():
            return sampled
        now, start = self.current_logprobs(), self.start_logprobs
        exact = {"reward": expected(now, self.rewards), "kl": expected(now, now - start)}
        exact_on = {"evaluated_on": "every possible completion"}
        beta = self.run.algorithm.options().get("kl_coef", 0.0)
        if beta is None:  # the price of the KL depends on the samples, so there is no one optimum
            return sampled | exact | exact_on
        best = optimal_logprobs(start, self.rewards, beta)
        first, reached, optimum = (objective(policy, start, self.rewards, beta) for policy in (start, now, best))
        against_optimum = {
            "objective": reached,
            "optimal_objective": optimum,
            "optimal_reward": expected(best, self.rewards),
            "optimality": (reached - first) / (optimum - first) if optimum - first > 1e-5 else None,
        }
        return sampled | exact | against_optimum | exact_on
