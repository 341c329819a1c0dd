"""Writing text as an MDP: the state is the text so far, and the action is the next token."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from datetime import date
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

import alignrl
from alignrl import Batch, Component, Metrics, Need, Rollout, Scores, Setup, State, Task, UserError
from alignrl_text.chat import ChatTemplate, Renderer, plain_text
from alignrl_text.chat.fitting import fit_prompts
from alignrl_text.data import Row, mapped, read_rows
from alignrl_text.data.cursor import shuffled_stream
from alignrl_text.data.digest import rows_digest
from alignrl_text.data.splits import NO_HASHES, load_trained, save_trained, split_rows
from alignrl_text.model.sequences import Ids, Sequences, padded
from alignrl_text.options import TextOptions
from alignrl_text.rewards.evaluation import Completion, judge, titles, weighted_sums
from alignrl_text.rewards.function import PythonReward

if TYPE_CHECKING:
    from alignrl_text.model.policy import Models
    from alignrl_text.sampling.exported import TextPolicy

T = TypeVar("T")
LOGGED_SAMPLES = 4
SHOWN_PROMPT_CHARACTERS = 1000
CACHE_BUDGET = 16
"""Sampling keeps no activations, so its cache may hold this many micro-batches' tokens."""


class TextTask(TextOptions, Task):
    """A causal language model that completes prompts."""

    name = "text"
    algorithm = "ppo"
    parallel = True
    adjustable = {"check_memory", "gradient_checkpointing", "micro_batch_tokens"}
    provides = {
        Need.TEXT,
        Need.ROLLOUTS,
        Need.EPISODES,
        Need.SHARED_STARTS,
        Need.ENTROPY,
        Need.REFERENCE,
        Need.TRUST_REGION,
        Need.HIDDEN,
        Need.TOKENS,
    }

    def model_post_init(self, context: Any) -> None:
        self.trained = NO_HASHES
        """What the model under evaluation was trained on."""

    def defaults(self, chosen: Mapping[str, Component]) -> dict[str, Any]:
        if Need.ROLLOUTS not in chosen["algorithm"].needs:
            return {}
        fields = type(chosen["algorithm"]).model_fields
        is_relative = {"kl_relative", "kl_coef"} <= fields.keys() and NoneType in get_args(fields["kl_coef"].annotation)
        algorithm = {
            "learning_rate": 2e-4 if self.trains_adapter else 2e-5,
            "kl_coef": None if is_relative else 0.02,
            "normalize_loss": True,
        }
        if getattr(chosen["algorithm"], "batch_size", None) == 1:
            algorithm["whiten"] = False  # whitening one completion removes its reward
        return {"algorithm": algorithm, "advantage": {"lam": 1.0}, "value": "head"}

    def verify(self, chosen: Mapping[str, Component]) -> None:
        if Need.ROLLOUTS in chosen["algorithm"].needs and "reward.0" not in chosen:
            raise UserError(
                "Training on text needs a reward, as in reward.name=python reward.function=rewards.py:score. "
                "See: alignrl list rewards"
            )

    def evaluating(self, run: alignrl.Run) -> None:
        self.trained = load_trained(run.model_folder)
        then = run.config["task"]
        held_out = then["eval_share"] if then.get("eval_data", "none") == "none" else -1
        if not self.trained.size and self.eval_data is None and self.eval_share > held_out:
            raise UserError(
                "This evaluation would hold out rows that the run was trained on. Leave task.eval_share as it was, "
                "or give other rows as task.eval_data."
            )

    def setup(self, run: Setup) -> None:
        """Read the data and the tokenizer. An algorithm that collects no rollouts calls `load_models` itself."""
        from alignrl_text.memory import check_memory
        from alignrl_text.model.loading import context_length, load_config, load_tokenizer

        self.run = run
        alignrl.use_huge_pages()
        read = partial(read_rows, columns=self.columns, say=run.say, version=self.data_version)
        rows = read(self.data)
        eval_rows = None if self.eval_data is None else read(self.eval_data, key="task.eval_data")
        self.digests = {"task.data": rows_digest(rows), "task.eval_data": rows_digest(eval_rows or [])}

        trust = self.trust_remote_code
        self.config = load_config(self.model, "task.model", trust_remote_code=trust)
        self.context = context_length(self.config)
        if self.check_memory:
            with run.processes.together():
                check_memory(self, self.config, run)
        tokenizer = load_tokenizer(
            self.tokenizer or self.model, "task.tokenizer" if self.tokenizer else "task.model", trust_remote_code=trust
        )
        template = ChatTemplate(
            tokenizer, self.chat_template_kwargs, today=self.today, say=run.say, literal=self.data_version == 1
        )
        if self.chat is True and not template.exists:
            raise UserError("task.chat is true, but the model has no chat template.")
        self.uses_chat = self.chat is not False and template.exists
        self.renderer = Renderer(template, chat=self.uses_chat)
        self.template_stop_ids = self.renderer.stop_ids(chain(rows, eval_rows or []))
        words = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        self.digests["The tokenizer"] = alignrl.digest([repr(words), repr(tokenizer.chat_template)])
        if Need.ROLLOUTS not in run.needs:
            self._split(rows, rows, eval_rows)
            return

        rows, uncut, longest = self._fitted(rows, "task.data")
        if eval_rows is not None:
            eval_rows, _, longest_held_out = self._fitted(eval_rows, "task.eval_data")
            longest = max(longest, longest_held_out)
        self._split(rows, uncut, eval_rows)
        self.stream = shuffled_stream(self.split.train, run)
        for reward in run.rewards:
            reward.setup(run)
            for source in filter(None, (rows, eval_rows)):
                reward.check_prompts(mapped(itemgetter("prompt"), source), self.max_new_tokens)
        self.load_models(longest, self.max_new_tokens).check_tokens(
            self.renderer.encode([row])[0] for row in chain(rows, eval_rows or [])
        )
        shown = tokenizer.decode(self.renderer.encode([self.split.train[0]])[0])[-SHOWN_PROMPT_CHARACTERS:]
        run.say(f"{len(self.split.train)} training prompts. The model sees the first as:\n{shown!r}")

    def today(self) -> date:
        """The date for chat templates. It goes into the run's config, so a resume and an evaluation keep it."""
        if self.template_date is None:
            self.template_date = self.run.processes.gather(date.today().isoformat())[0]
        return date.fromisoformat(self.template_date)

    def _split(self, rows: Sequence[Row], uncut: Sequence[Row], eval_rows: Sequence[Row] | None) -> None:
        inherited = load_trained(self.config.name_or_path)
        if inherited.size:
            self.digests["The starting model's list of training prompts"] = alignrl.digest([inherited.tobytes()])
        trained = np.concatenate([inherited, self.trained])
        by_conversation = self.split_by == "conversation"
        self.split = split_rows(
            rows, eval_rows, self.eval_share, uncut=uncut, by_conversation=by_conversation, trained=trained
        )
        if self.split.overlap:
            self.run.say(f"{self.split.overlap} of the rows in task.eval_data have a prompt that is also trained on.")

    def _fitted(self, rows: Sequence[Row], key: str) -> tuple[Sequence[Row], Sequence[Row], int]:
        if not any(row.get("prompt") for row in rows) and any(
            row.get("chosen") or row.get("completion") for row in rows
        ):
            raise UserError(f"{key} has no prompts to complete. Name their column, as in task.columns.prompt=question.")
        limit = self.context - self.max_new_tokens
        reason = f"the model reads {self.context}, and task.max_new_tokens takes {self.max_new_tokens}"
        if limit < 1:
            raise UserError(f"There is no room for a prompt: {reason}.")
        if self.max_prompt_tokens is not None and self.max_prompt_tokens < limit:
            limit, reason = self.max_prompt_tokens, "task.max_prompt_tokens"
        return fit_prompts(rows, self.renderer, limit, reason, self.long_prompts, key, self.run.say)

    def load_models(self, prompt_tokens: int, new_tokens: int, taught: Iterable[Ids] = ()) -> "Models":
        """Load the policy, for prompts and completions of up to these many tokens. It must learn to write `taught`."""
        from alignrl_text.model.policy import Models

        if self.config.is_encoder_decoder:  # transformers would load the decoder of some, and drop their encoder
            raise UserError("task.model is not a causal language model: it has an encoder and a decoder.")
        self.models = Models(self, self.run, self.renderer.tokenizer, prompt_tokens, new_tokens, taught)
        self.unlisted_stop_ids = self.template_stop_ids - self.models.stop_ids
        self.models.stop_ids |= self.template_stop_ids
        self.digests["The starting model, task.model,"] = self.models.start_digest
        return self.models

    def _complete(
        self, rows: Sequence[Row], uniforms: np.ndarray, mine: range
    ) -> tuple[list[Completion], list[list[float]]]:
        """Sample and judge a completion for each row. Also returns the log-probs that its tokens were drawn with.

        `mine` is where the rows lie among those of all the processes.
        """
        from alignrl_text.sampling.sampler import sample_with_logprobs

        models, prompts = self.models, self.renderer.encode(rows)
        sampled, logprobs = sample_with_logprobs(
            models.policy, prompts, torch.from_numpy(uniforms), models.stop_ids, CACHE_BUDGET * models.budget
        )
        completions = []
        for row, prompt_ids, ids in zip(rows, prompts, sampled, strict=True):
            finished = ids[-1] in models.stop_ids
            prompt, words = row["prompt"], ids[:-1] if finished else ids
            text = self.renderer.decode(prompt, prompt_ids, words, keep_markers=self.keep_markers)
            if self.keep_markers:
                prompt, text = self.renderer.with_prefill(prompt, prompt_ids, text)
            completions.append(Completion(row | {"prompt": prompt}, prompt_ids, ids, text, finished, {}))
        with self.run.processes.together():
            judge(self.run.rewards, completions)
        scores = self._gathered([done.rewards for done in completions])
        if any(None in own.values() for own in scores):
            # A missing score changes the totals of its row's other samples, which other processes may hold.
            totals = weighted_sums(self.run.rewards, scores, self._gathered([rows_digest([row]) for row in rows]))
            for done, place in zip(completions, mine, strict=True):
                done.reward = totals[place]
        return completions, logprobs

    def _uniforms(self, rows: int, *purpose: str | int) -> np.ndarray:
        """Drawn for the whole batch, so that the samples are the same on any number of processes."""
        return self.run.rng(*purpose).random((rows, self.max_new_tokens), dtype=np.float32)

    def collect(self, iteration: int, batch_size: int, group_size: int) -> Rollout:
        prompts = self.stream(iteration, batch_size // group_size)
        share = self.run.processes.share(len(prompts))
        mine = range(share.start * group_size, share.stop * group_size)
        uniforms = self._uniforms(batch_size, "sampling", iteration)[mine.start : mine.stop]
        completions, logprobs = self._complete([prompts[place // group_size] for place in mine], uniforms, mine)

        groups = [place // group_size for place, done in zip(mine, completions, strict=True) if done.reward is not None]
        scored = [done for done in completions if done.reward is not None]
        drawn = [row for row, done in zip(logprobs, completions, strict=True) if done.reward is not None]
        batch = _sequences(scored).as_batch(
            self.run.device,
            scores=torch.tensor([done.reward for done in scored], dtype=torch.float32),
            finished=torch.tensor([done.finished for done in scored], dtype=torch.bool),
            group=torch.tensor(groups, dtype=torch.long),
            sampler_logprobs=padded(drawn, 0, dtype=np.float32),
        )
        batch.scores, batch.gamma = batch.last_step * batch.scores[:, None], self.gamma
        samples = {
            row: _shown(done) | {"prompt_ids": done.prompt_ids, "completion_ids": done.ids}
            for row, done in enumerate(scored[:LOGGED_SAMPLES])
        }
        metrics = self._figures(self._gathered([_shown(done) for done in completions]))
        warnings = []
        if metrics["unscored"] == batch_size:
            warnings.append("No completion in this batch got a score, so there is nothing to learn from.")
        has_function = any(isinstance(reward, PythonReward) for reward in self.run.rewards)
        if iteration == 1 and has_function and _ignores_messages(scored):
            warnings.append(
                "The completions differ, and all got the same reward. If the reward function was written for strings: "
                'these rows are conversations, so it gets a list of messages, whose text is completion[0]["content"].'
            )
        return Rollout(batch, metrics, samples, warnings)

    def _gathered(self, samples: list[T]) -> list[T]:
        return [sample for share in self.run.processes.gather(samples) for sample in share]

    def _figures(self, samples: list[Metrics]) -> Metrics:
        figures = {name: _mean([sample[name] for sample in samples]) for name in ("reward", "length", "finished")}
        for title in titles(self.run.rewards) if len(self.run.rewards) > 1 else ():
            figures[f"reward/{title}"] = _mean([sample["rewards"][title] for sample in samples])
        return {**figures, "unscored": sum(sample["reward"] is None for sample in samples)}

    def evaluate(self) -> Metrics:
        return self.evaluate_on(self.split.held_out, self.eval_samples) | {"shortcuts_off": self.models.shortcuts_off}

    @torch.no_grad()
    def evaluate_on(self, rows: Sequence[Row], count: int) -> Metrics:
        """The figures of `count` completions, of the rows in turn."""
        mine = self.run.processes.share(count)
        uniforms = self._uniforms(count, "evaluation")[mine.start : mine.stop]
        completions, _ = self._complete([rows[place % len(rows)] for place in mine], uniforms, mine)
        kl = self.models.kl_to_start(_sequences(completions))
        samples = self._gathered([_shown(done) | {"kl": nats} for done, nats in zip(completions, kl, strict=True)])
        figures = self._figures(samples) | {"kl": _mean([sample["kl"] for sample in samples])}
        return figures | {"evaluated_on": self.split.description, "samples": samples}

    def parameters(self) -> list[nn.Parameter]:
        return [weight for weight in self.models.policy.parameters() if weight.requires_grad]

    def micro_batches(self, batch: Batch) -> list[Tensor]:
        parts = self.models.policy.micro_batches(Sequences.of(batch), self.models.budget)
        return [torch.tensor(rows, device=self.run.device) for rows in parts]

    def score(self, batch: Batch, needs: Set[str]) -> Scores:
        return self.models.policy.score(Sequences.of(batch), needs)

    def reference_logprobs(self, batch: Batch) -> Tensor:
        return self.models.reference_logprobs(Sequences.of(batch))

    def divergence(self, batch: Batch) -> Callable[[], Tensor]:
        sequences, policy = Sequences.of(batch), self.models.policy
        with torch.no_grad():
            old = policy.distributions(sequences)
        return lambda: sequences.spread((old.exp() * (old - policy.distributions(sequences))).sum(-1))

    def features(self, batch: Batch, kind: str) -> Sequences:
        return Sequences.of(batch)

    def feature_size(self, kind: str) -> int:
        return self.models.policy.width if kind == Need.HIDDEN else self.models.policy.vocabulary

    @property
    def horizon(self) -> int:
        return self.max_new_tokens

    def export(self, folder: Path) -> None:
        self.models.export(folder)
        if not self.run.processes.is_main:
            return
        save_trained(self.split.trained, folder)
        if self.unlisted_stop_ids:
            path = folder / "generation_config.json"
            generation = json.loads(path.read_text(encoding="utf-8")) | {"eos_token_id": sorted(self.models.stop_ids)}
            path.write_text(json.dumps(generation, indent=2) + "\n", encoding="utf-8")

    def export_size(self) -> int:
        return 4 * sum(weight.numel() for weight in self.models.policy.parameters())

    @classmethod
    def load_policy(cls, folder: Path) -> "TextPolicy":
        from alignrl_text.sampling.exported import TextPolicy

        options = cls.earlier_values() | {"chat_template_kwargs": {}} | alignrl.Run(folder.parent).config["task"]
        names = ("chat", "chat_template_kwargs", "keep_markers", "trust_remote_code")
        return TextPolicy(folder, **{name: options[name] for name in names})

    def adopt(self, folder: Path) -> None:
        self.models.adopt(folder)

    def state(self) -> State:
        return alignrl.module_state(self.models.policy) if hasattr(self, "models") else {}

    def load_state(self, state: State) -> None:
        if state:
            alignrl.load_module_state(self.models.policy, state)

    def fingerprints(self) -> dict[str, str]:
        return self.digests


def _sequences(completions: list[Completion]) -> Sequences:
    return Sequences([done.prompt_ids for done in completions], [done.ids for done in completions])


def _ignores_messages(scored: list[Completion]) -> bool:
    """The sign of a function that was written for strings: `len` or `in` on a list of one message never changes."""
    conversational = not any(isinstance(done.row["prompt"], str) for done in scored)
    return conversational and len({done.reward for done in scored}) == 1 < len({done.text for done in scored})


def _mean(values: list[Any]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _shown(done: Completion) -> Metrics:
    return {
        "prompt": plain_text(done.row["prompt"]),
        "completion": done.text,
        "reward": done.reward,
        "rewards": done.rewards,
        "length": len(done.ids),
        "finished": done.finished,
    }
