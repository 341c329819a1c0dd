"""A column or key that changes a row's meaning is used or named, however the data spells it."""

import copy
import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignrl import UserError
from alignrl_text import read_rows
from alignrl_text.data import Conversation, is_undesirable, tools_of


def user(text):
    return {"role": "user", "content": text}


def bot(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def read(source, columns={}, **options):  # noqa: B006
    notes = []
    return read_rows(source, columns, say=notes.append, **options), " ".join(notes)


def as_csv(path, records, cell=json.dumps):
    with path.open("w", newline="", encoding="utf-8") as file:
        lines = [[value if isinstance(value, str) else cell(value) for value in one.values()] for one in records]
        csv.writer(file).writerows([records[0], *lines])
    return path


def node(text, role, *replies, **keys):
    return {"text": text, "role": role, "replies": list(replies), "lang": "en", **keys}


CHAT = {"prompt": [user("a"), bot("b"), user("c")], "completion": [bot("d")]}
TREE = node(
    "a",
    "prompter",
    node("deleted", "assistant", rank=0, deleted=True),
    node("worse", "assistant", node("x", "prompter", node("y", "assistant")), rank=2),
    node(
        "b",
        "assistant",
        node("x", "prompter"),
        node("c", "prompter", node("d", "assistant", node("e", "prompter"))),
        rank=1,
    ),
)
CHATS = {
    "history as pairs": {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
    "history as messages": {"query": "c", "response": "d", "history": [user("a"), bot("b")]},
    "exchanges": {"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
    "capitals": {"conversation": [{"User": "a", "Bot": "b"}, {"Human": "c", "Assistant": "d"}]},
    "a chat history": {"prompt": "c", "completion": "d", "chat_history": [["a", "b"]]},
    "inputs and outputs": {"conversation": [{"input": "a", "output": "b"}, {"input": "c", "output": "d"}]},
    "parts with a value": {
        "messages": [
            {"role": turn["role"], "content": [{"type": "text", "value": turn["content"]}]}
            for turn in [*CHAT["prompt"], *CHAT["completion"]]
        ]
    },
    "a tree": {"message_tree_id": "t", "prompt": TREE},
    "a bare tree": TREE,
}


@pytest.mark.parametrize("name", CHATS)
def test_each_spelling_of_a_chat_gives_the_same_conversation(name):
    untouched = copy.deepcopy(CHATS[name])
    [row] = read_rows([CHATS[name]])
    assert {part: row[part] for part in CHAT} == CHAT and isinstance(row, Conversation)
    assert CHATS[name] == untouched


def test_a_table_of_open_assistant_messages_gives_its_trees():
    def flat(tree, name, parent):
        yield {key: value for key, value in tree.items() if key != "replies"} | {
            "message_id": name,
            "parent_id": parent,
        }
        for at, reply in enumerate(tree["replies"]):
            yield from flat(reply, f"{name}{at}", name)

    rows, notes = read([*flat(TREE, "p", None), *flat(TREE, "q", None)])
    assert rows == [CHAT, CHAT] and "best-ranked" in notes


def test_openai_preference_records():
    record = {"input": {"messages": [user("a")]}, "preferred_output": [bot("b")], "non_preferred_output": [bot("c")]}
    assert read_rows([record]) == [{"prompt": [user("a")], "chosen": [bot("b")], "rejected": [bot("c")]}]


ADD = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
NOW = {"name": "now", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
CALLS = [{"name": "add", "arguments": {"x": 1}}, {"name": "now", "arguments": {"zone": "UTC"}}]


def wrapped(functions):
    return [{"type": "function", "function": function} for function in functions]


USING_TOOLS = {
    "prompt": [user("a"), bot("", tool_calls=wrapped(CALLS)), {"role": "tool", "content": "2"}],
    "completion": [bot("b")],
    "tools": wrapped([ADD, NOW]),
}
AS_MESSAGES = {"messages": [*USING_TOOLS["prompt"], bot("b")], "tools": USING_TOOLS["tools"]}


def share_gpt(*calls):
    turns = [
        ("human", "a"),
        *(("function_call", json.dumps(call)) for call in calls),
        ("observation", "2"),
        ("gpt", "b"),
    ]
    return {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([ADD, NOW])}


def test_tool_calls_reach_one_form():
    quoted = wrapped([call | {"arguments": json.dumps(call["arguments"])} for call in CALLS])
    openai = AS_MESSAGES | {"messages": [user("a"), bot(None, tool_calls=quoted), *AS_MESSAGES["messages"][2:]]}
    rows = read_rows([AS_MESSAGES, openai, share_gpt(CALLS), share_gpt(*CALLS)])
    assert rows == [USING_TOOLS] * 4 and tools_of(rows[0]) == wrapped([ADD, NOW])


def test_tables_and_frames_give_the_rows_of_the_clean_file(tmp_path):
    import pandas
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([AS_MESSAGES]), tmp_path / "a.parquet")
    frame = pandas.read_parquet(tmp_path / "a.parquet")
    assert type(frame["messages"][0]).__name__ == "ndarray"
    tables = [as_csv(tmp_path / "a.csv", [AS_MESSAGES]), as_csv(tmp_path / "b.csv", [USING_TOOLS], repr)]
    for source in (tmp_path / "a.parquet", frame, *tables):
        assert read_rows(source) == [USING_TOOLS]
    pair = {"prompt": [user("a")], "chosen": [bot("b")], "rejected": [bot("c")]}
    pandas.DataFrame([pair]).to_parquet(tmp_path / "b.parquet")
    assert read_rows(pandas.read_parquet(tmp_path / "b.parquet").to_dict("records")) == [pair]


def test_json_that_is_no_conversation_stays_text():
    row = {"prompt": "[1] Who wrote to whom?", "completion": '[{"from": "Ann", "value": "Bo"}]'}
    assert read_rows([row]) == [row]


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_a_call_keeps_its_arguments_and_its_result(key):
    called = bot(None, tool_calls=[{"name": "add", key: {"a": 1}}])
    [row] = read_rows([[user("a"), called, {"role": "tool", "content": {"sum": 2}}]])
    assert row["prompt"][1]["tool_calls"] == wrapped([{"name": "add", "arguments": {"a": 1}}])
    assert row["prompt"][2]["content"] == '{"sum": 2}'


def test_a_mask_is_a_weight_and_an_unknown_key_is_named():
    masks = [{"loss": False}, {"loss_mask": 0}, {"masked": True}, {"masked": False}, {"skip": True}]
    rows, notes = read([[user("a"), bot("b", **mask)] for mask in masks])
    assert [row["completion"][0].get("weight") for row in rows] == [0, 0, 0, 1, None]
    assert notes == "task.data: a message's 'skip' has no effect unless the chat template reads it."


def test_messages_keep_their_weight_and_reasoning():
    thought = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "d"}]
    [row] = read_rows([[user("a"), bot("b", train=False), user("c"), bot(thought, weight=1.0)]])
    assert row["prompt"][1] == bot("b", weight=0)
    assert row["completion"] == [bot("d", weight=1, reasoning_content="hm")]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"context": "Ann is 7.", "question": "How old?", "answer": "7"}, "Ann is 7.\n\nHow old?"),
        ({"context": ["One.", "Two."], "question": "Which?"}, "One.\n\nTwo.\n\nWhich?"),
        ({"context": "Ann is 7.", "question": "Ann is 7. How old?"}, "Ann is 7. How old?"),
        ({"context": "Ann is 7.", "input": "How old?", "output": "7"}, "Ann is 7.\n\nHow old?"),
        ({"contexts": ["Ann is 7."], "User Query": "How old?"}, "Ann is 7.\n\nHow old?"),
        ({"context": None, "question": "How old?", "history": []}, "How old?"),
        ({"System Prompt": "s", "question": "q"}, [{"role": "system", "content": "s"}, user("q")]),
        ({"User Prompt": "q", "Chosen": "a", "Rejected": "b"}, "q"),
        ({"human": "q", "assistant": "a"}, "q"),
    ],
)
def test_what_belongs_in_the_prompt_is_there(record, prompt):
    [row], notes = read([record])
    assert (row["prompt"], notes) == (prompt, "")


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"prompt": "a", "context": "only for the judge"}, "context"),
        ({"question": "a", "choices": ["x", "y"]}, "choices"),
        ({"question": "a", "context": {"title": "x"}}, "context"),
        ({"prompt": "a", "history": "a broken arm"}, "history"),
        ({"prompt": "a", "tools": "hammer"}, "tools"),
        ({"prompt": "a", "completion": "b", "label": 3}, "label"),
        ({"text": "a", "label": False}, "label"),
    ],
)
def test_a_column_that_the_model_does_not_see_is_named_and_kept(record, column):
    [row], notes = read([record])
    assert f"does not see these columns: {column}." in notes and row[column] == record[column]
    assert "a" in (row["prompt"], row.get("completion")) and not tools_of(row) and not is_undesirable(row)


def test_an_unknown_role_and_an_empty_prompt_are_told():
    assert "the role 'asistant'" in read([[user("a"), {"role": "Asistant ", "content": "b"}]])[1]
    assert "'question' is empty" in read([{"question": None, "chosen": "a", "rejected": "b"}])[1]


def test_a_second_system_prompt_is_named():
    assert "columns: system." in read([{"system": "s", "messages": [{"role": "system", "content": "t"}, user("a")]}])[1]


@pytest.mark.parametrize(
    ("name", "labels", "bad"),
    [
        ("label", ["TRUE", "False"], [False, True]),
        ("Label", ["0", "1"], [True, False]),
        ("kto_tag", ["false", "true"], [True, False]),
        ("label", ["0", "1", "2"], [False] * 3),
    ],
)
def test_verdicts_in_a_table_are_read_and_classes_are_not(tmp_path, name, labels, bad):
    path = as_csv(tmp_path / "a.csv", [{"prompt": "a", "completion": "b", name: label} for label in labels])
    assert [*map(is_undesirable, read_rows(path))] == bad


def test_a_part_can_be_turned_off():
    record = {"question": "a", "answer": "b", "context": "c", "label": False}
    [row] = read_rows([record], {"context": "none", "label": "none"})
    assert row == {"prompt": "a", "completion": "b", "answer": "b", "context": "c", "original_label": False}


def test_pairs_are_not_left_without_a_prompt_that_they_may_have(tmp_path):
    pair = {"id": "p1", "Customer Message": "Where is it?", "Chosen": "Here.", "Rejected": "No."}
    path = as_csv(tmp_path / "a.csv", [pair])
    with pytest.raises(UserError, match=r"line 2: .*column 'customer message' is not used"):
        read_rows(path)
    assert read_rows(path, {"prompt": "Customer Message"})[0]["prompt"] == "Where is it?"
    assert read_rows(path, {"prompt": "none"})[0]["prompt"] == ""


def test_a_dotted_path_names_what_is_inside_a_column(tmp_path):
    record = {"data": {"question": "q", "answers": ["x", "y"]}, "a.b": "s"}
    columns = {"prompt": "data.question", "answer": "data.answers.1", "context": "a.b"}
    for source in ([record], as_csv(tmp_path / "a.csv", [record])):
        [row] = read_rows(source, columns)
        assert (row["prompt"], row["completion"], row["answer"]) == ("s\n\nq", "y", "y") and "data" in row


@pytest.mark.parametrize(
    ("record", "columns", "cause"),
    [
        ({"prompt": "a", "tools": '[{"name": '}, {}, "'tools' is not valid JSON"),
        ([user("a"), {"from": "function_call", "value": "add(1)"}], {}, "a tool call must be JSON"),
        ([user("a"), bot("", tool_calls=wrapped([{"name": "f", "arguments": "{x"}]))], {}, "must be a JSON object"),
        ([user("a"), bot("b", weight=0.5)], {}, "weight must be 0 or 1"),
        ([user([{"type": "image", "value": "cat.png"}])], {}, "other than text"),
        ({"data": {"q": "a"}}, {"prompt": "data.question"}, "no 'question' in 'data'"),
        ({"messages": [user("a")], "notes": "n"}, {"context": "notes"}, "no place for"),
    ],
)
def test_what_cannot_be_used_is_refused(record, columns, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        read_rows([record], columns)


WORDS = """prompt question instruction input output messages chosen rejected system context history tools label text
role content from value user assistant function_call tool_calls function name arguments weight type replies rank"""
WORD = st.sampled_from(WORDS.split())
CELL = st.recursive(
    WORD | st.sampled_from([None, 0, True, "", "[", "[1]", user("a"), bot("b")]),
    lambda cell: st.lists(cell, max_size=2) | st.dictionaries(WORD, cell, max_size=3),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.sampled_from([{}, {"question": "a"}, {"messages": [user("a")]}]), st.dictionaries(WORD, CELL, max_size=3))
def test_any_record_gives_a_row_or_an_error_with_its_place(start, rest):
    try:
        [row] = read_rows([start | rest])
    except UserError as error:
        assert "row 1: " in str(error)
    else:
        assert isinstance(row["prompt"], str) or all(isinstance(turn["content"], str) for turn in row["prompt"])


def test_version_1_gives_the_rows_that_older_runs_were_saved_with():
    extras = {"context": "c", "history": [["x", "y"]], "label": "false", "system_prompt": "s", "tools": "[]"}
    call = {"from": "function_call", "value": "{}", "weight": 0.5}
    records = [
        {"question": "a", "output": "b", **extras},
        [call],
        {"User Prompt": "a b", "chosen": "c", "rejected": "d"},
    ]
    assert read_rows(records, version=1) == [
        {"prompt": "a", "completion": "b", "output": "b", **extras},
        {"prompt": [{"role": "function_call", "content": "{}", "weight": 0.5}]},
        {"prompt": "", "chosen": "c", "rejected": "d", "User Prompt": "a b"},
    ]
