"""No row that a model was trained on is ever called held out."""

import json
import random

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import alignrl
from alignrl import UserError
from alignrl_text.data.splits import TRAINED_FILE, split_rows
from tests.text import tiny
from tests.text.supervised.test_stages import started, train, turns

OPENINGS = [f"w{a} w{b}" for a in range(5, 25) for b in range(5, 15)]
ROWS = [{"prompt": opening, "completion": " w5"} for opening in OPENINGS]


def prompts_of(rows):
    return {row["prompt"] for row in rows}


def as_transcript(messages):
    names = {"user": "Human", "assistant": "Assistant"}
    return "".join(f"\n\n{names[turn['role']]}: {turn['content']}" for turn in messages) + "\n\nAssistant:"


@given(st.integers(0, 1000), st.sampled_from([list, as_transcript]))
def test_the_rows_for_a_chats_turns_stay_together(seed, form):
    rng, rows = random.Random(seed), []
    for chat in range(60):
        texts = [f"{seed} {chat}", *(rng.choice("abc") for _ in range(6))]
        rows += [{"prompt": form(turns(*texts[:end])), "chat": chat} for end in rng.sample([1, 3, 5, 7], 2)]
    split = split_rows(rows, None, 0.5)
    assert split.holds_out and not {row["chat"] for row in split.train} & {row["chat"] for row in split.held_out}


def test_examples_that_all_prompts_begin_with_do_not_make_them_one_chat():
    rows = [{"prompt": turns("2 + 2?", "4", "3 + 3?", "6", opening)} for opening in OPENINGS]
    assert 8 <= len(split_rows(rows, None, 0.1).held_out) < 40


def test_single_turns_and_older_runs_go_by_the_hash_of_the_whole_prompt():
    def is_held(text):
        return xxhash.xxh3_64_intdigest(text.encode()) < 0.1 * 2**64

    assert prompts_of(split_rows(ROWS, None, 0.1).held_out) == {*filter(is_held, OPENINGS)}
    rows = [{"prompt": turns(opening, "a", "b"), "text": f"{opening}\na\nb"} for opening in OPENINGS]
    held_out = split_rows(rows, None, 0.1, by_conversation=False).held_out
    assert {row["text"] for row in held_out} == {*filter(is_held, (row["text"] for row in rows))}


def test_truncating_leaves_every_stage_the_same_rows():
    rows = [row | {"prompt": "w30 " * 9 + row["prompt"], "id": at} for at, row in enumerate(ROWS)]
    task = {"data": rows, "long_prompts": "truncate", "max_prompt_tokens": 4}
    with started("sft", task=task) as stage, tiny.started(task=task) as run:
        splits = stage.corpus.split, run.task.corpus.split
    assert all(len(row["prompt"].split()) == 4 for row in splits[1].held_out)
    held_out = [{row["id"] for row in split.held_out} for split in splits]
    assert held_out[0] == held_out[1] and 8 <= len(held_out[0]) < 40


def test_a_prompt_that_is_cut_down_to_a_trained_one_is_not_held_out():
    cut = [{"prompt": "the same ending"} if at % 4 == 0 else row for at, row in enumerate(ROWS)]
    split = split_rows(cut, None, 0.2, uncut=ROWS)
    assert split.holds_out and not prompts_of(split.held_out) & prompts_of(split.train)


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    return train(folder / "run", "sft", ROWS, tiny.save(folder / "start", tiny.model()), iterations=1)


HELD_OUT = prompts_of(split_rows(ROWS, None, 0.1).held_out)


def test_a_later_stage_holds_out_nothing_that_an_earlier_one_trained_on(sft, tmp_path):
    task = {"data": ROWS, "eval_share": 0.5}
    with tiny.started(str(sft.model_folder), task=task) as run:
        assert prompts_of(run.task.corpus.split.held_out) == HELD_OUT
    everything = tiny.train(tmp_path, str(sft.model_folder), task=task | {"eval_share": 0}, iterations=1)
    with tiny.started(str(everything.model_folder), task=task) as run:
        assert run.task.evaluate()["evaluated_on"].startswith("the training prompts, because the model was trained")


def test_an_evaluation_with_a_larger_share_uses_no_trained_row(sft):
    task = {"data": ROWS, "eval_share": 0.5}
    result = alignrl.evaluate(sft.path, task=task, quiet=True)
    assert result["rows"]["evaluated"] == len(HELD_OUT) and result["loss"] == pytest.approx(sft.summary["loss"])


def test_a_run_with_no_list_of_its_prompts_cannot_be_evaluated_on_a_larger_share(tmp_path):
    run = train(tmp_path / "run", "sft", ROWS, tiny.save(tmp_path / "start", tiny.model()), iterations=1)
    (run.model_folder / TRAINED_FILE).unlink()
    assert alignrl.evaluate(run.path, task={"data": ROWS}, quiet=True)["rows"]["evaluated"] == len(HELD_OUT)
    with pytest.raises(UserError, match=r"could hold out rows that .* was trained on"):
        alignrl.evaluate(run.path, task={"data": ROWS, "eval_share": 0.5}, quiet=True)


def test_evaluation_data_that_repeats_training_prompts_is_counted():
    said = []
    with started("sft", ROWS[:9], task={"eval_data": ROWS[6:12]}, say=said.append):
        assert "3 of the rows in task.eval_data have a prompt that is also trained on." in said


def test_a_run_with_no_list_of_its_prompts_is_evaluated_on_other_rows_only_as_eval_data(tmp_path):
    for name, rows in [("own", ROWS), ("other", ROWS[::2])]:
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    start, other = tiny.save(tmp_path / "start", tiny.model()), str(tmp_path / "other.json")
    run = train(tmp_path / "run", "sft", str(tmp_path / "own.json"), start, iterations=1)
    (run.model_folder / TRAINED_FILE).unlink()
    assert alignrl.evaluate(run.path, task={"eval_data": other}, quiet=True)["rows"]["evaluated"] == len(ROWS) // 2
    with pytest.raises(UserError, match=r"give other rows as task\.eval_data"):
        alignrl.evaluate(run.path, task={"data": other}, quiet=True)
