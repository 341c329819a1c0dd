"""Rewards that check a completion against a rule or an answer."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignrl import UserError
from alignrl_text import ExactMatch, find_answer
from alignrl_text.rewards.answers import algebra
from tests.text import tiny


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("#### -3", -3),
        ("#### 1,000", 1000),
        ("#### 42" + " and then 7 more" * 500, 42),
        ("5 + 37\n#### 42\n\nQuestion: what is 2 + 5?\n#### 7", 42),
        ("#### 1. Add them\n40 + 2\n#### 42", 42),
        ("####\n**$1,234.50**.", "1234.5"),
        ("#### -$5", -5),
        ("#### −3", -3),
        (r"First \boxed{1}, but really \boxed{\frac{3}{4}}. 5", "0.75"),
        ("<answer> 8 </answer> 9", 8),
        ("The answer is 12, from 3 and 4.", 12),
        ("So 10-3", 3),
        ("It is 1, 2, 3, or 4.", 4),
        ("It falls to -2.5 degrees", "-2.5"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number_is_found(text, answer):
    assert find_answer(text) == Decimal(answer)


@given(st.integers(-(10**30), 10**30), st.text(st.characters(exclude_characters="#"), max_size=30))
def test_a_marked_number_is_read_exactly_whatever_is_around_it(number, other):
    assert find_answer(f"{other}\n#### {number:,}\n{other}") == number


@pytest.mark.parametrize(
    ("completion", "answer", "search", "score"),
    [
        ("so 1000.0", "10 * 100 = 1000\n#### 1,000", "anywhere", 1),
        ("#### 3", "#### -3", "anywhere", 0),
        ("so 42", 42, "marked", 0),
        ("#### 42", 42.0, "marked", 1),
        ("It is 42", "42", "whole", 0),
        (" 42.\n", "42", "whole", 1),
        ("Hm. The answer is **paris**.", "Paris", "anywhere", 1),
        ("Paris or Rome", "Paris", "anywhere", 0),
        ("NYC", ["New York", "nyc"], "anywhere", 1),
        ([{"role": "assistant", "content": "7"}], [{"role": "assistant", "content": "#### 7"}], "anywhere", 1),
        ("0", 0, "anywhere", 1),
        ("", "0", "anywhere", 0),
        ("1/0 " + "9" * 5000, "1", "anywhere", 0),
        ("7", None, "anywhere", None),
        ("", "", "anywhere", None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_exact_match(completion, answer, search, score):
    assert ExactMatch(search=search).score(["?"], [completion], answer=[answer]) == [score]


def paid(completion, answer, prompt="?", **options):
    return ExactMatch(**options).score([prompt], [completion], answer=[answer])[0]


WRONG = [
    (r"\boxed{6\sqrt{5}}", 6),
    (r"\boxed{2^{10}}", 2),
    ("#### 1e5", 1),
    (r"\boxed{1\frac{1}{2}}", 5.5),
    (r"So it is $6\sqrt{5}$.", 5),
    (r"So it is 6\sqrt{5}", 5),
    ("It comes to 2^10", 10),
    ("The answer is 2x + 1.", 2),
    ("The answer is 2π.", 2),
    ("#### 5 million", 5),
    ("#### 3:45", 3),
    ("#### 3 or 4", 3),
    ("#### 1,0000", 1),
    (r"\boxed{5!}", 5),
    (r"\boxed{2m}", 2),
    (r"\boxed{2abc}", 2),
    (r"\boxed{\frac{1}{2}}", r"\frac{1}{2} at^2"),
    ("#### 2 3", 6),
    ("#### 3 2 1", "1 2 3"),
    (r"\boxed{3} or \boxed{4}", 4),
    (r"\boxed{5 \text{ hours } 30 \text{ minutes}}", 5),
    (r"\boxed{3} is wrong. It is \boxed{\pi}", 3),
    (r"\boxed{\text{no solution}} as 3 fails", 3),
    (r"\boxed{\unknown{ & \frac{1}{2} ^^ }}", 0.5),
    (r"\boxed{2^{-30}}", 0.0),
    ("#### 0.0000001", 0.0000002),
    ("#### 0.33", "1/3"),
    ("#### 0.5%", "50%"),
    (r"\boxed{5\text{ km}}", r"5\text{ cm}"),
    (r"\boxed{(2, 1)}", "(1, 2)"),
    (r"\boxed{listen}", "silent"),
    (r"\boxed{no}", "on"),
    (r"\boxed{2 dogs, 3 cats}", "2 cats, 3 dogs"),
    (r"\boxed{2024-05-01}", "2024-01-05"),
    (r"\boxed{D2R2}", "R2D2"),
    ("#### 7 April", "7 March"),
    ("The answer is (B) or (C)", "B"),
    (r"<think>Perhaps \boxed{12}. No.</think> The answer is 15.", 12),
    (r"<think>Perhaps \boxed{12}, but", 12),
    ("#### –5", 5),
    ("The answer is negative 5", 5),
    ("#### 5 hundred", 5),
    ("#### 10 to 12", 10),
    ("#### 4 to 3", "3 to 4"),
    ("So we get 6*sqrt(5)", 5),
    (r"\boxed{0.1\overline{6}}", 0.16),
    ("<seed:think>It may be 12", 12),
]
RIGHT = [
    (r"\boxed{\frac{\sqrt{5}}{3}}", r"\frac{\sqrt{5}}{3}"),
    (r"\boxed{\dfrac{\sqrt5}{3}}", r"So we get $\boxed{\frac{\sqrt{5}}{3}}$."),
    (r"\boxed{7400}", r"7,\!400"),
    (r"\boxed{35}", r"35^\circ"),
    (r"\boxed{\text{B}}", "B"),
    (r"\boxed{\textbf{(B) } 42}", r"\text{(B)}"),
    (r"\boxed{y + 2}", "y+2"),
    ("2 + y", "y+2"),
    (r"\boxed{-b + a}", "a-b"),
    (r"\boxed{2^{10}}", 1024),
    ("#### 1e5", 100000),
    (r"\boxed{1\frac{1}{2}}", 1.5),
    ("#### 1 1/2", 1.5),
    ("#### 5 million", "5,000,000"),
    ("The answer is 2√3.", r"\sqrt{12}"),
    ("The answer is sqrt(2)/2, as shown.", r"\frac{1}{\sqrt{2}}"),
    ("The answer is 2*pi", r"2\pi"),
    ("The answer is:\n\\[\n(x+1)^2\n\\]\nI hope that helps.", "x^2 + 2x + 1"),
    (r"Hence \(\frac{\pi}{2}\) is the angle.", r"\pi/2"),
    (r"$\boxed{3}$ and $\boxed{-1}$", "-1, 3"),
    (r"\boxed{\left(1, \frac{1}{2}\right]}", "(1,0.5]"),
    (r"\boxed{\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}}", r"\begin{pmatrix}\frac{1}{2}\\2\end{pmatrix}"),
    (r"\boxed{x = 5}", 5),
    (r"\boxed{5}", "x=5"),
    (r"\boxed{12 \text{ square inches}}", r"12 \mbox{ inches}^2"),
    (r"\boxed{12^{\text{th}}}", 12),
    (r"\boxed{4t}", "4 t"),
    (r"\boxed{12 \text{ cm}^2}", 12),
    (r"\boxed{12}", r"12\text{ cm}^2"),
    (r"\boxed{\$18.90}", 18.9),
    (r"\boxed{25\%}", 0.25),
    ("#### 0.333333", "1/3"),
    ("#### 0.3", 0.1 + 0.2),
    ("#### 18 (9 * 2)", 18),
    ("#### 18 a day", 18),
    ("#### 18 m.", 18),
    ("**Final Answer**: 18! That was 1 step.", 18),
    ('{"answer": 18}', 18),
    ("答案是18个", 18),
    ("<answer>There are 18 apples</answer> 3", 18),
    (r"<answer>\boxed{Paris}</answer>", "paris"),
    ("#### Solution\n\\boxed{\\text{Paris}}", "Paris"),
    ("The answer is Paris. It lies on the Seine.", "Paris"),
    (r"\boxed{4:30 \text{ p.m.}}", r"\text{4:30 p.m.}"),
    (r"\boxed{18}. Put it in \boxed{}", 18),
    ("true", True),
    (r"<think>Perhaps \boxed{12}. No.</think> The answer is 15.", 15),
    ("#### 12?</think>15", 15),
    (r"<seed:think>\boxed{12}</seed:think>15", 15),
    ("<|channel>thought\n#### 12<channel|>15", 15),
    ("<|START_THINKING|>#### Rome<|END_THINKING|><|START_RESPONSE|>Paris<|END_RESPONSE|>", "Paris"),
    ("The answer is <|begin_of_box|>Paris<|end_of_box|>", "Paris"),
    ("#### –5", -5),
    ("#### ４２", 42),
    ("#### 3 to 4", "3 to 4"),
    ("The answer is 3.14 to 2 decimal places.", 3.14),
    (r"\boxed{\approx 3.5}", 3.5),
    (r"\boxed{1.1\overline{6}}", "7/6"),
    ([{"role": "assistant", "content": "15", "reasoning_content": r"\boxed{12}"}], 15),
]


@pytest.mark.parametrize(("completion", "answer"), WRONG)
def test_a_wrong_answer_is_not_paid(completion, answer):
    assert paid(completion, answer) == 0


@pytest.mark.parametrize(("completion", "answer"), RIGHT, ids=str)
def test_a_right_answer_is_paid_however_it_is_written(completion, answer):
    assert paid(completion, answer) == 1


def test_restating_the_sum_earns_nothing():
    assert [paid(text, 85, "What is 37 + 48?") for text in ("#### 48 + 37", "#### 37 + 48 = 85")] == [0, 1]


def test_an_endless_calculation_is_wrong_and_stops_nothing_on_any_thread(monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(algebra, "SECONDS", 0.3)
            assert pool.submit(paid, r"\boxed{9^{9^{9}}}", 1).result() == 0
        assert [*pool.map(paid, [r"\boxed{3^2}", r"\boxed{3^3}"], [9, 9])] == [1, 0]


def test_plain_numbers_and_words_need_no_algebra(monkeypatch):
    monkeypatch.delattr(algebra.Checker, "ask")
    answers = [r"\boxed{\frac{36}{2}}", "#### $18.00 in all", r"\(x = 9 \cdot 2 = 18\)", "It is 17", "No idea"]
    assert [paid(text, 18) for text in answers] == [1, 1, 1, 0, 0] and paid("Rome", "Paris") == 0


@given(
    st.lists(
        st.sampled_from([*"{}$\\ .,-/e09x\n(", r"\boxed{", "####", "answer is", r"\text{", "<think>"]), max_size=20
    )
)
def test_any_text_has_one_answer_or_none(pieces):
    text = "".join(pieces)
    assert isinstance(find_answer(text), Decimal | str | None) and paid(text, "Paris") == 0


@pytest.mark.parametrize("column", [None, "reward_model", "reward_model.ground_truth"])
@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_an_answer_inside_a_column_is_found(column, stored):
    truth = [stored({"style": "rule", "ground_truth": "7"})] * 2
    assert ExactMatch(column=column).score(["?"] * 2, ["#### 7", "#### 8"], reward_model=truth) == [1, 0]


def test_a_reply_that_is_labelled_bad_is_no_right_answer():
    assert ExactMatch().score(["?"] * 2, ["7"] * 2, completion=["7"] * 2, label=[True, False]) == [1, None]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"value": 7}, "reward.column=answer.value"),
        ([["s", "p", "o"]], "reward function"),
        ("We add the two numbers, and so we get 7 in all.", "more words than task.max_new_tokens"),
    ],
)
def test_an_answer_that_can_never_match_is_refused_before_training(answer, message):
    task = {"data": [{"prompt": "w5", "answer": 7}, {"prompt": "w6", "answer": answer}]}
    with pytest.raises(UserError, match=f"could never match .*{message}"):
        tiny.started(reward="exact-match", task=task).__enter__()


def test_exact_match_reads_the_rows_answer_which_the_model_never_sees():
    speaker = tiny.with_logits([0.0] * 5 + [50.0, 0.0])
    rows = [{"question": "8", "answer": "#### 7"}, {"question": "8 8", "answer": "#### 8"}]
    task = {"data": rows, "tokenizer": tiny.tokenizer(words=["7", "8"])}
    with tiny.started(speaker, reward="exact-match", task=task) as run:
        samples = run.task.collect(1, 2, 1).samples.values()
    assert {sample["prompt"]: sample["reward"] for sample in samples} == {"8": 1, "8 8": 0}


@pytest.mark.parametrize(("column", "message"), [(None, "reward.column"), ("glod", "Did you mean 'gold'")])
def test_exact_match_with_no_answers_is_refused_before_training(column, message):
    reward, task = {"name": "exact-match", "column": column}, {"data": [{"prompt": "w5", "gold": 1}]}
    with pytest.raises(UserError, match=message):
        tiny.started(reward=reward, task=task).__enter__()


@pytest.mark.parametrize(
    ("options", "misses"), [({}, [2, 6]), ({"target": 5, "tolerance": 1}, [2, 0]), ({"unit": "words"}, [1, 3])]
)
def test_length_is_the_distance_from_its_target(options, misses):
    with tiny.started(reward={"name": "length", **options}) as run:
        scores = run.rewards[0].score(["", ""], ["a", " a b c"], completion_ids=[[5, 0], [5] * 6])
    assert scores == pytest.approx([-miss / 6 for miss in misses])
