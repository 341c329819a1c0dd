import csv
import gzip
import json
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignrl import UserError
from alignrl_text import read_rows
from alignrl_text.data import Conversation, files, mapped, selected
from alignrl_text.data.records import MAX_NESTING, MAX_ROW_CHARACTERS

CLEAN = 'prompt,level\n"Hello, there",1\nNA,2\n007,3\n{x},4\n"say ""hi""\nagain",5\n'
PROMPTS = ["Hello, there", "NA", "007", "{x}", 'say "hi"\nagain']
ROWS = [{"prompt": prompt, "level": str(level)} for level, prompt in enumerate(PROMPTS, 1)]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


def separated_by(separator):
    return CLEAN.replace(",", separator).replace(f"Hello{separator}", "Hello,")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        separated_by(";"),
        separated_by("\t"),
        separated_by(", "),
        CLEAN.replace("prompt,level", "PROMPT ,Level "),
        CLEAN.replace("NA,2\n", "\nNA,2\n,\n  \n") + ",\n\n",
        "My prompts\n\n" + CLEAN,
        "Question,\n,\n" + CLEAN,
        "# Exported: today, at noon\n" + CLEAN,
        "sep=;\n" + separated_by(";"),
        CLEAN.replace("\n", ",\n").replace('"",\n', '""\n'),
    ],
)
def test_a_table_gives_the_same_rows_however_it_was_saved(write, content):
    assert read_rows(write("rows.CSV", content)) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS)),
        ("a.jsonl", "".join("\ufeff" + json.dumps(row) + "\r\n \r\n" for row in ROWS)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
        ("a.json", json.dumps({"prompt": PROMPTS, "level": list("12345")})),
        ("a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, ROWS)).encode(), mtime=0)),
    ],
)
def test_json_in_each_layout(write, name, content):
    assert read_rows(write(name, content)) == ROWS


def test_text_has_a_prompt_a_line_and_breaks_only_at_line_ends(write):
    rows = read_rows(write("a.txt", '\ufeffNA \r\n\r\n"open\r\none\x85two\u2028three\x0c!\r\n007'))
    assert [row["prompt"] for row in rows] == ["NA", '"open', "one\x85two\u2028three\x0c!", "007"]


def test_unbalanced_quotes_in_plain_tsv_merge_no_rows(write):
    sentences = ['"It opens well', "Dull\x85 very dull", 'A "classic", they say', '"Brave" it is not', "Fine"]
    body = "".join(f"{sentence}\t{at % 2}\n" for at, sentence in enumerate(sentences))
    assert [row["prompt"] for row in read_rows(write("a.tsv", "prompt\tlabel\n" + body))] == sentences
    for name in ("b.tsv", "b.txt"):
        rows = read_rows(write(name, body), {"prompt": "1", "answer": "2"})
        assert [(row["prompt"], row["answer"]) for row in rows] == list(zip(sentences, "01010", strict=True))


def test_what_the_reader_decided_is_said(write):
    notes = []
    rows = read_rows(write("a.csv", 'Title\nprompt,n\n"a,1\nb",2\n'), say=notes.append)
    assert rows == [{"prompt": "a,1\nb", "n": "2"}]
    assert "line 1: skipped above the header: 'Title'" in notes[0] and "lines 3 to 4" in notes[1]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.csv", "prompt,n\na,1\nb, c,2\n", 3, "3 cells"),
        ("a.csv", 'prompt,n\n"a\nb",1\nc\n', 4, "1 cells"),
        ("a.csv", 'prompt,n\na,1\n"b,2\nc,3\n', 3, "a quote opens"),
        ("a.tsv", 'prompt\tn\n"a\t1\nb"\t2\n', 2, "join lines 2 to 3"),
        ("a.csv", "prompt,n\na,1\n,2\n", 3, "prompt is empty"),
        ("a.csv", "prompt,Prompt\na,b\n", 1, "two columns"),
        ("a.csv", "prompt,n\na,1\nprompt,n\n", 3, "header is repeated"),
        ("a.csv", "red,1\ntext,2\nblue,3\n", 1, "a title or a row"),
        ("a.csv", "review,stars\ngood,5\n", 1, "task.columns.prompt"),
        ("a.csv", "prompt\na\ncafé\n".encode("cp1252"), 3, "not UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n', 3, "not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "\\ud800"}\n', 2, "not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": null}\n', 2, "prompt is empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"review": "b"}\n', 2, "review"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": }\n]', 3, "not valid JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(write, name, content, line, cause):
    with pytest.raises(UserError, match=rf"{name}, line {line}: .*{cause}"):
        read_rows(write(name, content))


@pytest.mark.parametrize(("name", "content"), [("a.csv", "prompt\n"), ("a.csv", ""), ("a.txt", "\n"), ("a.json", "[]")])
def test_empty_data_is_refused(write, name, content):
    with pytest.raises(UserError, match=r"task\.eval_data.*no rows"):
        read_rows(write(name, content), key="task.eval_data")


def test_a_missing_or_unknown_file_is_named(write):
    with pytest.raises(UserError, match=r"no file data/absent\.jsonl"):
        read_rows("data/absent.jsonl")
    with pytest.raises(UserError, match=r"\.parquet"):
        read_rows(write("a.xlsx", "PK"))
    with pytest.raises(UserError, match=r"Name the file, as in .*train\.csv"):
        read_rows(write("train.csv", CLEAN).removesuffix("train.csv"))


@pytest.mark.parametrize("form", ["a.txt|{}", "a.csv|prompt\n{}", 'a.jsonl|"a"\n"{}"', 'a.json|["{}"]'])
def test_a_row_may_be_long_but_not_past_the_limit(write, form):
    name, template = form.split("|")
    assert len(read_rows(write(name, template.format("x" * 1_000_000)))[-1]["prompt"]) == 1_000_000
    with pytest.raises(UserError, match="10,000,000 characters"):
        read_rows(write(name, template.format("x" * (MAX_ROW_CHARACTERS + 1))))


@pytest.mark.parametrize("depth", [MAX_NESTING, 100_000])
def test_nesting_past_the_limit_is_refused(write, depth):
    with pytest.raises(UserError, match=r"line 2: .*nested more than"):
        read_rows(write("a.jsonl", '"a"\n{"prompt": "b", "x": ' + "[" * depth + "]" * depth + "}"))


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.jsonl", "", '{"prompt": "Write a review of item %d."}'),
        ("a.jsonl", "", '{"messages": [{"role": "user", "content": "%d"}, {"role": "assistant", "content": "é"}]}'),
        ("a.csv", "question,answer\n", "What is the sum of the first %d numbers in this list?,A rather large number"),
        ("a.txt", "", "Write a short and friendly review of item %d."),
    ],
)
def test_a_large_file_gives_the_same_rows_in_under_twice_its_size(write, monkeypatch, name, header, line):
    content = header + "".join(line % at + "\n" for at in range(10_000))
    path = write(name, content)
    listed = read_rows(path)
    monkeypatch.setattr(files, "LARGE_FILE_BYTES", 1000)
    tracemalloc.start()
    rows = read_rows(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(content)
    assert rows == listed and rows[-3:] == listed[-3:] and rows != listed[::-1]
    assert isinstance(rows[5], Conversation) == isinstance(listed[5], Conversation)
    assert [*mapped(lambda row: row["prompt"], selected(rows, [7, 2]))] == [listed[7]["prompt"], listed[2]["prompt"]]


def test_a_bad_byte_far_into_a_file_is_given_its_line(write):
    with pytest.raises(UserError, match="line 5001: this is not UTF-8"):
        read_rows(write("a.txt", b"a prompt\n" * 5000 + b"caf\xe9\n"))


CELL = st.text(st.sampled_from("ab ,;\t\"'\n\\\x85é#"), max_size=8).filter(str.strip)


@settings(max_examples=150)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_wrote_is_read_back_or_called_ambiguous(tmp_path_factory, pairs, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("prompt", "completion"), *pairs])
    try:
        assert [(row["prompt"], row["completion"]) for row in read_rows(path)] == pairs
    except UserError as error:
        assert separator == "\t" and "each could be a row" in str(error)


def test_parquet_and_the_objects_of_other_libraries(tmp_path):
    import datasets
    import pandas

    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", dataset, dataset.with_format("numpy"), pandas.DataFrame(ROWS)):
        assert read_rows(source) == ROWS
    assert read_rows(dataset.select([2, 0])) == [ROWS[2], ROWS[0]]
    with pytest.raises(UserError, match="several splits"):
        read_rows(datasets.DatasetDict(train=dataset))
    (tmp_path / "b.parquet").write_text("not Parquet")
    with pytest.raises(UserError, match="as Parquet"):
        read_rows(tmp_path / "b.parquet")


def test_dataset_folders_and_hub_ids_take_a_config_and_a_split(tmp_path, monkeypatch):
    import datasets

    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1]))
    splits.save_to_disk(tmp_path / "saved")
    assert read_rows(tmp_path / "saved") == ROWS
    assert read_rows(f"{tmp_path}/saved::test") == ROWS[:1]

    hub = {("owner/sums", "main"): splits, ("owner/plain", None): splits}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: hub[name, config])
    assert read_rows("owner/plain") == ROWS
    assert read_rows("owner/sums:main:test") == ROWS[:1]
    with pytest.raises(UserError, match="Did you mean 'test'"):
        read_rows("owner/sums:main:tests")
    with pytest.raises(UserError, match="owner/absent is not a file or a dataset"):
        read_rows("owner/absent")


def test_the_command_prints_strict_json_through_the_columns_option(write, cli):
    path = write("a.jsonl", '{"q": "a\\u001b[2J", "gold": "b", "n": NaN}\n')
    code, out, _ = cli("data", path, "task.columns.prompt=q", "completion=gold", "--json")
    assert (code, out) == (0, '{"prompt": "a\\u001b[2J", "completion": "b", "gold": "b", "n": null}\n')
    code, _, err = cli("data", path)
    assert code == 2 and "task.columns.prompt=q" in err


def test_the_preview_counts_rows_and_sends_the_terminal_no_codes(write, cli):
    code, out, _ = cli("data", write("a.csv", "prompt,x\x1b[0m\n[red]a\x1b[2J,1\nb,2\nb,3\n"))
    assert code == 0 and out.startswith("3 rows") and "1 of the rows repeat" in out
    assert "[red]a" in out and "\x1b" not in out


def test_reading_plain_files_imports_nothing_heavy(write):
    script = (
        "import sys, alignrl_text.data.command as command; command.read_rows(sys.argv[1]);"
        "print({'torch', 'datasets', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, write("a.csv", CLEAN)], text=True) == "set()\n"
