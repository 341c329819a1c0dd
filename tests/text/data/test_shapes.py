import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignrl import UserError
from alignrl_text import read_rows
from alignrl_text.data import Conversation


def turns(*contents, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[at % 2], "content": content} for at, content in enumerate(contents)]


def reply(*contents):
    return turns(*contents, first="assistant")


SYSTEM = {"role": "system", "content": "Be brief."}
SHAPES = {
    "a string": ("007", {"prompt": "007"}),
    "prompt and completion": (
        {"Prompt": "a", "completion": " b", "ID": 1},
        {"prompt": "a", "completion": " b", "ID": 1},
    ),
    "language modelling": ({"text": "a b"}, {"prompt": "", "completion": "a b"}),
    "a pair": ({"prompt": "a", "chosen": "b", "rejected": "c"},) * 2,
    "a pair alone": (
        {"chosen": "It is b", "rejected": "It is c"},
        {"prompt": "", "chosen": "It is b", "rejected": "It is c"},
    ),
    "conversational": ({"prompt": turns("a"), "completion": reply("b"), "label": True},) * 2,
    "messages": ({"messages": turns(*"abcd")}, {"prompt": turns(*"abc"), "completion": reply("d")}),
    "unanswered messages": (turns(*"abc"), {"prompt": turns(*"abc")}),
    "messages beside their first turn": (
        {"prompt": "a", "messages": turns(*"abcd")},
        {"prompt": turns(*"abc"), "completion": reply("d")},
    ),
    "messages as JSON": ({"messages": '[{"role": "user", "content": "a"}]'}, {"prompt": turns("a")}),
    "content in parts": (
        [{"role": "user", "content": [{"type": "text", "text": "a"}], "name": None}],
        {"prompt": turns("a")},
    ),
    "ShareGPT": (
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"prompt": [SYSTEM, *turns("a")], "completion": reply("b")},
    ),
    "a ShareGPT pair": (
        {
            "conversations": [{"from": "human", "value": "a"}],
            "chosen": {"from": "gpt", "value": "b"},
            "rejected": {"from": "gpt", "value": "c"},
        },
        {"prompt": turns("a"), "chosen": reply("b"), "rejected": reply("c")},
    ),
    "a pair that repeats its prompt": (
        {"prompt": "a", "chosen": turns("a", "b"), "rejected": turns("a", "c")},
        {"prompt": turns("a"), "chosen": reply("b"), "rejected": reply("c")},
    ),
    "Alpaca": (
        {"instruction": "Add.", "input": "1 2", "output": "3", "text": "Add. 1 2 3"},
        {"prompt": "Add.\n\n1 2", "completion": "3", "output": "3", "text": "Add. 1 2 3"},
    ),
    "Alpaca with no input": (
        {"instruction": "Hi", "input": "", "output": "b"},
        {"prompt": "Hi", "completion": "b", "output": "b"},
    ),
    "question and answer": ({"Question": "1+2?", "Answer": 3}, {"prompt": "1+2?", "completion": "3", "answer": 3}),
    "an answer for a reward only": ({"prompt": "a", "answer": [["s", "p", "o"]]},) * 2,
    "a transcript": (
        {"text": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: d"},
        {"prompt": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", "completion": " d"},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_row_and_leaves_the_source_alone(shape):
    record, row = SHAPES[shape]
    untouched = copy.deepcopy(record)
    assert read_rows([record]) == [row]
    assert record == untouched


def test_a_whole_conversation_is_told_apart_from_a_prompt_with_its_completion():
    whole, parts = read_rows([{"messages": turns(*"abcd")}, {"prompt": turns(*"abc"), "completion": reply("d")}])
    assert whole == parts and isinstance(whole, Conversation) and not isinstance(parts, Conversation)


def test_transcripts_split_at_the_last_shared_turn_even_if_one_is_a_prefix():
    start = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: A colour?\n\nAssistant:"
    for chosen, rejected in [
        (" Blue", " Black"),
        (" Blue", " Blue sky"),
        (" Blue\n\nHuman: Why?\n\nAssistant: Sky", " Blue"),
    ]:
        rows = read_rows([{"chosen": start + chosen, "rejected": start + rejected}])
        assert rows == [{"prompt": start, "chosen": chosen, "rejected": rejected}]
    rows = read_rows([{"chosen": turns(*"abcd"), "rejected": turns(*"abcdef")}])
    assert rows == [{"prompt": turns(*"abc"), "chosen": reply("d"), "rejected": reply(*"def")}]


EXCHANGES = st.lists(st.tuples(*[st.sampled_from(["a", "a b", "", "Assistant: a"])] * 2), min_size=1, max_size=3)


@settings(max_examples=150)
@given(EXCHANGES, EXCHANGES, st.booleans())
def test_both_sides_of_a_pair_can_be_rebuilt_exactly(first, second, as_text):
    def whole(exchanges):
        if as_text:
            return "".join(f"\n\nHuman: {asked}\n\nAssistant: {said}" for asked, said in exchanges)
        return turns(*(text for exchange in exchanges for text in exchange))

    pair = {"chosen": whole(first), "rejected": whole(second)}
    [row] = read_rows([pair])
    assert bool(row["prompt"]) == (first[0][0] == second[0][0])
    for side, original in pair.items():
        assert row[side] and (row["prompt"] + row[side] if row["prompt"] else row[side]) == original


def test_the_columns_option_maps_any_layout_and_loses_no_column():
    record = {"Body": "a", "gold": "b", "prompt": "template 7", "n": 1}
    assert read_rows([record], {"prompt": "body", "answer": "gold"}) == [
        {"prompt": "a", "completion": "b", "gold": "b", "original_prompt": "template 7", "n": 1, "answer": "b"}
    ]
    assert read_rows([{"text": "a", "label": 1}], {"prompt": "text"}) == [{"prompt": "a", "label": 1}]
    assert read_rows([{"a": "x", "b": "y"}], {"chosen": "b", "rejected": "a"}) == [
        {"prompt": "", "chosen": "y", "rejected": "x"}
    ]


def cyclic():
    record = {"prompt": "a"}
    record["self"] = record
    return record


@pytest.mark.parametrize(
    ("source", "columns", "message"),
    [
        ([{"q": "a"}], {"promt": "q"}, "Did you mean 'prompt'"),
        ([{"question": "a"}], {"prompt": "questoin"}, "row 1: .*Did you mean 'question'"),
        ([{"q": "a"}], {"prompt": "q", "answer": "Q"}, "both the prompt and the answer"),
        ([{"answer": "a"}], {}, "no column holds a prompt"),
        (["a", {"chosen": "b"}], {}, "row 2: .*no `rejected`"),
        ([{"chosen": "b", "rejected": None}], {}, "rejected is empty"),
        ([{"prompt": float("nan")}], {}, "prompt is empty"),
        ([{"prompt": ["a", "b"]}], {}, "needs `role` and `content`"),
        ([[{"role": "user", "content": [{"type": "image"}]}]], {}, "other than text"),
        (["\ud800"], {}, "half of a character"),
        ([None], {}, "a row must be"),
        ([cyclic()], {}, "nested"),
        ({"prompt": ["a", "b"], "answer": ["c"]}, {}, "different lengths"),
        (iter(["a"]), {}, "make a list"),
        ([], {}, "no rows"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(source, columns, message):
    with pytest.raises(UserError, match=message):
        read_rows(source, columns)
