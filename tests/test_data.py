"""Every way of saving the same pairs gives the same pairs, and a bad file is named with its line."""

import gzip
import json
from functools import partial

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from openrlhf_purm import RewardModel
from openrlhf_purm.data.config import Columns, DataConfig
from openrlhf_purm.data.files import read_rows
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.selection import training_pairs
from openrlhf_purm.data.sides import make_sample, split_sides
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.errors import UserError
from tests.helpers import preference_rows, write_jsonl

compress = partial(gzip.compress, mtime=0)  # The bytes go into a test's id, which must be the same in every worker.

ROWS = [{"prompt": "Où?", "chosen": "Ici.", "rejected": "Là."}, {"prompt": "Why?", "chosen": "So.", "rejected": "No."}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
EXPECTED = [Pair(*(make_sample(row["prompt"], row[side]) for side in ("chosen", "rejected"))) for row in ROWS]


def make_pair(*cells):
    return Pair(*split_sides(*cells))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.json", LINES.encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.jsonl.gz", compress(LINES.encode())),
        ("A.JSON.GZ", compress(json.dumps(ROWS).encode())),
        ("a.jsonl", ("\n" + LINES + "\n{}\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.replace("chosen", "Chosen").replace("prompt", "PROMPT ").encode()),
    ],
)
def test_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_pairs(str(tmp_path / name))) == EXPECTED


def test_parquet_and_data_sets(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "hub" / "data" / "train-00000-of-00001.parquet")
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "saved")
    for source in ("hub/data/train-00000-of-00001.parquet", "hub", "saved"):
        assert list(read_pairs(str(tmp_path / source))) == EXPECTED
    with pytest.raises(UserError, match=r"no split `test`\. It has: train"):
        next(read_pairs(str(tmp_path / "hub"), split="test"))


@pytest.mark.parametrize(
    ("prompt", "side"),
    [
        (lambda p: [user(p)], lambda p, r: r),
        (lambda p: [user(p)], lambda p, r: [assistant(r)]),
        (lambda p: p, lambda p, r: [user(p), assistant(r)]),
        (lambda p: None, lambda p, r: [user(p), assistant(r)]),
        (lambda p: None, lambda p, r: f"\n\nHuman: {p}\n\nAssistant: {r}"),
        (lambda p: None, lambda p, r: f"Human: {p}\n\nAssistant: {r}"),
        (lambda p: f"\n\nHuman: {p}\n\nAssistant:", lambda p, r: f" {r}"),
        (lambda p: None, lambda p, r: f"{p} {r}"),
    ],
)
def test_a_prompt_inside_the_sides_equals_a_prompt_column(tmp_path, prompt, side):
    rows = [
        {"prompt": prompt(row["prompt"]), **{key: side(row["prompt"], row[key]) for key in ("chosen", "rejected")}}
        for row in ROWS
    ]
    assert list(read_pairs(write_jsonl(tmp_path / "a.jsonl", rows))) == EXPECTED


words = st.text("abc .", min_size=1).map(str.strip).filter(bool)


@given(st.lists(words, min_size=1, max_size=5).filter(lambda turns: len(turns) % 2), words, words)
def test_transcripts_keep_their_turns_and_a_fake_turn_stays_in_the_response(turns, chosen, rejected):
    roles = [("Human", user), ("Assistant", assistant)] * 3
    text = "".join(f"\n\n{name}: {turn}" for (name, _), turn in zip(roles, turns, strict=False)) + "\n\nAssistant: "
    messages = [role(turn) for (_, role), turn in zip(roles, turns, strict=False)]
    rejected += "\n\nHuman: more\n\nAssistant: yes"
    expected = Pair(make_sample(messages, chosen), make_sample(messages, rejected))
    assert make_pair(None, text + chosen, text + rejected) == expected


def test_columns_by_flag(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [dict(zip("qab", row.values(), strict=True)) for row in ROWS])
    assert list(read_pairs(file, Columns(prompt_key="q", chosen_key="a", rejected_key="b"))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "a.jsonl does not exist"),
        ("a.jsonl", b"\n", "a.jsonl has no rows"),
        ("a.jsonl", LINES.encode() + b'{"prompt": "cut', "a.jsonl, line 3, column 12: broken JSON"),
        ("a.json", b'[\n{"a": 1},\n]', "a.json, line [23], column .*: broken JSON"),
        ("a.jsonl", LINES.encode() + b'{"chosen": "x"}', "line 3: there is no `rejected`"),
        ("a.jsonl", b'{"good": "x", "bad": "y"}', "line 1: .* good, bad.*--data.chosen_key"),
        ("a.jsonl", b'{"chosen": [{"text": 1}], "rejected": "y"}', "line 1: expected text, or messages"),
        ("a.jsonl", b'{"chosen": "\\ud83d", "rejected": "y"}', "line 1: the text holds half of a character"),
        ("a.jsonl", b"7", "line 1: expected an object"),
        ("a.jsonl", LINES.encode("utf-16"), "a.jsonl is not UTF-8"),
        ("a.jsonl.gz", compress(LINES.encode())[:-9], "cannot read .*a.jsonl.gz"),
        ("a.parquet", b"not parquet", "cannot read .*a.parquet"),
        ("a.xlsx", b"", "cannot read a .xlsx file"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_pairs(str(tmp_path / name)))


def test_an_endless_line_is_refused_unless_it_is_one_array(tmp_path, monkeypatch):
    monkeypatch.setattr("openrlhf_purm.data.files.MAX_LINE", 100)
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "a"}] * 50))
    assert len(list(read_rows(str(tmp_path / "a.json")))) == 50
    for name in ("a.jsonl", "a.csv"):
        (tmp_path / name).write_bytes(bytes(101))
        with pytest.raises(UserError, match="line 1: it has over 100 characters"):
            next(read_rows(str(tmp_path / name)))


def test_pairs_that_are_identical_after_truncation_are_dropped_and_counted(purm):
    long = "word " * 500
    pairs = [
        *EXPECTED,
        make_pair("Hi", "same", "same"),
        make_pair("Hi", long + "a", long + "b"),
        make_pair(long, "a", "b"),
    ]
    tally = Tally()
    data = tokenized(pairs, RewardModel.from_pretrained(purm).render, tally)
    assert data["index"][:] == [0, 1, 2] and data["given"][:] == [0, 1, 4]
    assert "dropped 2 whose sides have the same tokens; kept 3 pairs; 1 of them had a prompt cut" in str(tally)


def test_halves_share_no_prompt_and_lose_no_pair(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", preference_rows(100, 0) * 2)
    proxy, gold = (list(training_pairs(DataConfig(dataset=file, half=half), 0)) for half in ("proxy", "gold"))
    assert len(proxy) + len(gold) == 200 and min(len(proxy), len(gold)) > 60
    assert not {pair.chosen.prompt for pair in proxy} & {pair.chosen.prompt for pair in gold}


def test_a_path_may_hold_a_comma(tmp_path):
    odd, plain = (write_jsonl(tmp_path / name, ROWS) for name in ("set=a,size=b.jsonl", "c.jsonl"))
    assert list(training_pairs(DataConfig(dataset=f"{odd},{plain}"), 0)) == EXPECTED * 2


def test_flipping_and_mixing(tmp_path):
    big, small = write_jsonl(tmp_path / "a.jsonl", preference_rows(1000, 0)), write_jsonl(tmp_path / "b.jsonl", ROWS)
    flipped = training_pairs(DataConfig(dataset=big, flip_labels=0.3), 0)
    assert sum(a != b for a, b in zip(flipped, read_pairs(big), strict=True)) == pytest.approx(300, abs=45)
    mixed = list(training_pairs(DataConfig(dataset=f"{big},{small}", dataset_probs="0.8,0.2"), 0))
    assert set(mixed) == {*read_pairs(big), *EXPECTED}
    assert 0.1 < sum(pair in EXPECTED for pair in mixed) / len(mixed) < 0.25
