"""Which rows a text task completes, and with which random numbers."""

import pytest
import torch
from torch.testing import assert_close

import alignrl
from alignrl import RewardError, Rollout, UserError
from alignrl_policy_gradient import PPO
from alignrl_text import Sequences
from tests.runs import assert_same_run
from tests.text import tiny

PROMPTS = [f"w{token}" for token in range(5, 28)]
TASK = {"data": PROMPTS, "eval_share": 0}


class Uneven(PPO):
    """Draws once in the first iteration, twice in the second and so on."""

    name = "uneven"

    def collect(self, iteration):
        draws = [PPO.collect(self, iteration) for _ in range(iteration)]
        return Rollout.join(draws, self.run.processes)


class Prompts:
    """A reward that keeps the prompts of each training batch, and fails at one of them."""

    __name__ = "prompts"

    def __init__(self, fails_at=None):
        self.batches, self.fails_at = [], fails_at

    def __call__(self, prompts, completion_ids):
        if len(prompts) == 2:
            assert len(self.batches) != self.fails_at
            self.batches.append(prompts)
        return [sum(ids) for ids in completion_ids]


def greedy(network, prompt):
    return network.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()


def test_a_second_collect_takes_the_next_rows():
    with tiny.started(task=TASK) as run:
        draws = [run.task.collect(iteration, size, 1) for iteration, size in [(1, 8), (1, 8), (2, 7)]]
    prompts = [token for rollout in draws for token in rollout.batch.observations[:, 0].tolist()]
    assert sorted(prompts) == list(range(5, 28))


def test_a_second_collect_of_the_same_row_has_other_random_numbers():
    def draws():
        with tiny.started(task={"data": ["w5"]}) as run:
            return [Sequences.of(run.task.collect(iteration, 8, 8).batch).completions for iteration in (1, 1, 1, 2)]

    found = draws()
    assert len({str(completions) for completions in found}) == 4 and found == draws()


@pytest.mark.parametrize("fails_at", [None, 3, 4], ids=["finished", "in the first draw", "in a later draw"])
def test_a_resume_goes_on_from_the_row_where_the_run_was(tmp_path, fails_at):
    start = tiny.save(tmp_path / "start", tiny.model())
    tables = tiny.tables(start, task=TASK) | {"algorithm": Uneven(batch_size=2), "iterations": 4, "quiet": True}
    whole, first, rest = Prompts(), Prompts(fails_at), Prompts()
    unbroken = alignrl.train(out=tmp_path / "unbroken", **tables | {"reward": whole})
    if fails_at is None:
        alignrl.train(out=tmp_path / "run", **tables | {"reward": first, "iterations": 2})
    else:
        with pytest.raises(RewardError):
            alignrl.train(out=tmp_path / "run", **tables | {"reward": first})
    resumed = alignrl.resume(tmp_path / "run", iterations=4, algorithm=Uneven(batch_size=2), reward=rest, quiet=True)
    assert len({prompt for batch in whole.batches for prompt in batch}) == 20
    assert first.batches[:3] + rest.batches == whole.batches
    assert_same_run(resumed, unbroken)


def test_chosen_starts_are_the_training_rows_with_those_indices():
    with tiny.started(task=TASK) as run:
        assert run.task.start_count == len(PROMPTS)
        rollout = run.task.collect_from(1, [3, 0, 3], 2)
        for wrong in (-1, len(PROMPTS)):
            with pytest.raises(UserError, match=f"no start {wrong}: the task has 23"):
                run.task.collect_from(1, [wrong])
        drawn = run.task.collect(1, len(PROMPTS), 1)
    assert rollout.batch.observations[:, 0].tolist() == [8, 8, 5, 5, 8, 8]
    assert rollout.batch.group.tolist() == [0, 0, 1, 1, 2, 2] and rollout.starts == {0: 3, 1: 0, 2: 3}
    assert [5 + start for start in drawn.starts.values()] == drawn.batch.observations[:, 0].tolist()


def test_greedy_completions_are_those_of_generate_and_leave_sampling_as_it_was():
    network = tiny.model("llama")
    with tiny.started(network, task=TASK) as run, tiny.started(network, task=TASK) as other:
        text = Sequences.of(run.task.collect_from(1, range(8), greedy=True).batch)
        assert_close(run.task.collect(1, 8, 1).batch.tensors(), other.task.collect(1, 8, 1).batch.tensors())
    assert text.completions == [greedy(network, [token]) for token in range(5, 13)]


def test_a_greedy_evaluation_completes_each_row_once():
    network = tiny.model("llama")
    with tiny.started(network, task={"data": ["w5", "w6 w7"], "eval_greedy": True, "eval_samples": 9}) as run:
        samples = run.task.evaluate()["samples"]
    expected = [[token for token in greedy(network, prompt) if token != tiny.EOS] for prompt in ([5], [6, 7])]
    assert [tiny.tokenizer().encode(sample["completion"]) for sample in samples] == expected


def test_joined_metrics_are_the_means_over_all_that_was_sampled():
    scores, bonuses = iter([[1, None, None, None], [2, 3, 4, 5]]), iter([[None] * 4, [None, None, 0, 1]])
    lengths = []

    def score(completion_ids):
        lengths.extend(map(len, completion_ids))
        return next(scores)

    def bonus(completions):
        return next(bonuses)

    ends_if_greedy = tiny.with_logits([0.1 * (token == tiny.EOS) for token in range(32)])
    with tiny.started(ends_if_greedy, task=TASK, reward=[score, bonus]) as run:
        draws = [run.task.collect_from(1, range(4), greedy=True), run.task.collect(1, 4, 1)]
        metrics = Rollout.join(draws, run.processes).metrics
    assert sum(lengths[:4]) != sum(lengths[4:])
    expected = {"reward": 16 / 5, "reward/score": 3, "reward/bonus": 0.5, "length": sum(lengths) / 8, "unscored": 3}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
