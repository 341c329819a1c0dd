"""Reward functions that are async, were written for TRL, or return parts."""

import asyncio
import json
import os
import pickle
import signal
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection

import numpy as np
import pytest
import torch
from transformers import TrainerState

import alignrl
from alignrl import RewardError
from alignrl_text.rewards import failures
from tests.runs import assert_same_run
from tests.text import tiny
from tests.text.rewards.server import PATIENCE, as_reward, scored, serving, totals

TEXTS = ["one", "three", "fifteen", "ab"]
CHAT = [{"role": "user", "content": "?"}]


@pytest.mark.parametrize("in_notebook", [False, True])
def test_async_functions_of_every_form_wait_at_the_same_time(in_notebook):
    everyone = asyncio.Barrier(4)

    async def meets(completions, factor=1):
        await asyncio.wait_for(everyone.wait(), PATIENCE)
        return [factor * len(text) for text in completions]

    class Callable:
        async def __call__(self, completions):
            return await meets(completions, 10)

    class Plugin(alignrl.Reward):
        name = "plugin"

        async def score(self, prompts, completions, /, **columns):
            return await meets(completions, 100)

    def ask():
        plain, wrapper = lambda completions: [0.5] * 4, lambda completions: meets(completions)
        return totals(TEXTS, Callable(), plain, partial(meets, factor=1000), Plugin(), wrapper)

    async def cell():
        return ask()

    assert (asyncio.run(cell()) if in_notebook else ask()) == [1111 * len(text) + 0.5 for text in TEXTS]


def test_a_connection_that_a_function_keeps_works_in_later_iterations_and_runs(tmp_path):
    kept = []

    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)

    async def remote(completions):
        if not kept:
            server = await asyncio.start_server(echo, "127.0.0.1", 0)
            kept.extend([*await asyncio.open_connection(*server.sockets[0].getsockname()), server])
        kept[1].write(json.dumps([*map(len, completions)]).encode() + b"\n")
        return json.loads(await asyncio.wait_for(kept[0].readline(), PATIENCE))

    tiny.train(tmp_path / "first", reward=remote)
    second = tiny.train(tmp_path / "second", reward=remote)
    assert all(sample["reward"] == len(sample["completion"]) for sample in second.summary["samples"])


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_ctrl_c_cancels_a_waiting_function_and_saves(tmp_path):
    cancelled = threading.Event()

    async def reward(completion_ids, trainer_state, hangs=False):
        if hangs and trainer_state.global_step == 2:
            try:
                for _ in range(PATIENCE * 2):
                    os.kill(os.getpid(), signal.SIGINT)
                    await asyncio.sleep(0.5)
            finally:
                cancelled.set()
        return [sum(ids) * (1 + trainer_state.epoch) for ids in completion_ids]

    with pytest.raises(KeyboardInterrupt, match="Stopped and saved after iteration 2"):
        tiny.train(tmp_path / "run", reward=partial(reward, hangs=True), iterations=4)
    assert cancelled.wait(PATIENCE)
    resumed = alignrl.resume(tmp_path / "run", quiet=True, **tiny.tables(reward=reward, iterations=4))
    assert_same_run(tiny.train(tmp_path / "unbroken", reward=reward, iterations=4), resumed)


@pytest.mark.parametrize("prompt", ["?", CHAT])
@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_an_async_function_that_fails_is_called_once_and_ends_the_others(error, prompt):
    calls, cancelled = [], threading.Event()

    async def grade(completion):
        if "fifteen" in str(completion):
            raise error("no")
        return 1

    async def broken(completions):
        calls.append(len(completions))
        return await asyncio.gather(*map(grade, completions))

    async def slow(completions):
        try:
            await asyncio.sleep(10 * PATIENCE)
        finally:
            cancelled.set()

    with pytest.raises(RewardError, match=f"'broken' raised {error.__name__}: no .* the completion 'fifteen'"):
        scored(TEXTS, slow, broken, prompt=prompt)
    assert calls == [4] and cancelled.wait(PATIENCE)
    assert totals(["one"], broken) == [1]


def test_a_broken_plain_function_wastes_no_async_call(recwarn):
    async def paid(completions):
        pytest.fail("It was called.")

    with pytest.raises(RewardError, match="ZeroDivisionError"):
        scored(TEXTS, paid, lambda completions: 1 / 0)
    assert not recwarn


@pytest.mark.parametrize("threads", [False, True])
def test_a_plain_function_that_sends_requests_is_not_called_again(threads):
    def grade(text):
        connection.request("POST", "/", json.dumps({"messages": [{"content": json.dumps({"completion": text})}]}))
        return float(json.load(connection.getresponse())["choices"][0]["message"]["content"])

    def paid(completions):
        return [*(pool.map if threads else map)(grade, completions)]

    with serving(lambda text, _: "?" if text == "ab" else "1") as server, ThreadPoolExecutor(1) as pool:
        connection, reward = HTTPConnection(*server.server_address), as_reward(paid)
        assert totals(["opens the connection"], reward) == [1]
        with pytest.raises(RewardError, match=r"ValueError.* the completion 'ab'"):
            scored(TEXTS, reward)
        connection.close()
    assert server.asked()[1:] == TEXTS


def test_a_plain_function_that_writes_to_an_encrypted_connection_opened_earlier_is_not_called_again():
    calls = []
    connection = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), False, "localhost")
    with pytest.raises(RewardError, match="SSLWantReadError"):
        scored(TEXTS, lambda prompts: calls.append(prompts) or connection.write(b"request"))
    assert len(calls) == 1


def test_a_plain_function_that_waits_for_something_unseen_is_not_called_again():
    calls = []

    def waits(completions):
        calls.append(time.sleep(2 * failures.LONGEST_LOCAL_WAIT))
        sys.exit()

    with pytest.raises(RewardError, match="on a batch that starts with"):
        scored(TEXTS, waits)
    assert len(calls) == 1


def test_a_trl_function_sees_progress_and_logs(tmp_path):
    seen = []

    def curriculum(prompts, completions, **kwargs):
        state = kwargs["trainer_state"]
        assert isinstance(state, TrainerState) and state.is_world_process_zero
        seen.append((state.global_step, state.max_steps, state.epoch, state.num_train_epochs))
        kwargs["log_extra"]("letters", np.array([*map(len, completions)]))
        for value in (state.global_step, torch.tensor(10.0), float("nan")):
            kwargs["log_metric"]("mine", value)
        kwargs["log_metric"](name="kl", value=-7)
        return (len(text) for text in completions)

    run = tiny.train(tmp_path, reward=curriculum, iterations=3, algorithm={"batch_size": 4, "group_size": 2})
    evaluation = (3, 3, 1.5, 2)
    assert seen == [evaluation, (0, 3, 0, 2), (1, 3, 0.5, 2), (2, 3, 1, 2), evaluation]
    assert [line["mine"] for line in run.metrics] == [5, 5.5, 6] and run.summary["mine"] == 6.5
    assert all(line["logged/kl"] == -7 != line["kl"] for line in run.metrics)
    samples = [*map(json.loads, (run.path / "samples.jsonl").read_text().splitlines())]
    assert samples and all(sample["extras"] == {"letters": len(sample["completion"])} for sample in samples)


def test_a_function_may_treat_all_its_keywords_as_columns():
    def by_row(completions, **columns):
        columns = pickle.loads(pickle.dumps(columns))
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return [json.loads(json.dumps(row))["level"] for row in rows]

    assert totals(TEXTS, by_row, level=3) == [3] * 4


def test_a_column_wins_over_an_argument_of_its_name():
    assert totals(["a"], lambda log_metric, trainer_state: log_metric + trainer_state[1:], log_metric=2) == [2]


def test_an_extra_column_of_the_wrong_length_is_refused():
    with pytest.raises(RewardError, match="gave log_extra 1 values of 'x' for 4"):
        scored(TEXTS, lambda log_extra: log_extra("x", [1]) or [0] * 4)


@pytest.mark.parametrize("by_sample", [False, True])
def test_parts_are_summed_and_each_is_logged(by_sample):
    def graded(completions):
        if by_sample:
            return [{"size": len(text), "bonus": np.float32(2)} for text in completions]
        return {"size": [*map(len, completions)], "bonus": torch.full([len(completions)], 2)}

    with tiny.started(reward={"name": "python", "function": graded, "weight": 0.5}) as run:
        rollout = run.task.collect(1, 4, 1)
    sizes = [len(sample["completion"]) for sample in rollout.samples.values()]
    assert rollout.batch.scores.sum(1).tolist() == [(size + 2) / 2 for size in sizes]
    expected = {"reward/graded": np.mean(sizes) + 2, "reward/graded/size": np.mean(sizes), "reward/graded/bonus": 2}
    assert expected.items() <= rollout.metrics.items()


def test_a_missing_part_is_not_read_as_zero():
    assert totals("abc", lambda prompts: [{"a": 1, "b": 8}, {"a": 2}, None]) == [9, 10, None]


def test_a_part_named_as_the_total_is_the_whole_score():
    def f(completions):
        return [{"right": True, "score": 0.25, "answer": text} for text in completions]

    [episode] = scored(["a"], f)
    assert (episode.reward, episode.rewards, episode.extras) == (0.25, {"f": 0.25, "f/right": 1}, {"answer": "a"})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({}, "a dict with no parts"),
        ({"a": [1, 2], "b": [1]}, "part 'b' .* returned 1 scores for 2"),
        ({"a": 1.0}, "part 'a' .* returned 1.0 for 2"),
        ([{"a": 1}, {"a": float("nan")}], "part 'a' .* returned nan .* completion 'y'"),
        ([1, {"a": 1}], r"returned {'a': 1} for .* completion 'y'"),
    ],
)
def test_a_bad_part_is_named(result, message):
    with pytest.raises(RewardError, match=message):
        scored("xy", lambda prompts: result)
