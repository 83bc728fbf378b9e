"""Data as it is published: the right side wins, and a tie never does."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.files import read_rows
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import UserError
from tests.helpers import ROOT, write_jsonl

SHARED = ROOT.parent / "shared" / "data"


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def read(tmp_path, rows, **columns):
    tally = Tally()
    pairs = list(read_pairs(write_jsonl(tmp_path / "rows.jsonl", rows), Columns(**columns), tally=tally))
    return [(p.chosen.prompt[-1].content, p.chosen.response, p.rejected.response) for p in pairs], pairs, tally


ARENA = {"conversation_a": chat("Q", "A"), "conversation_b": chat("Q", "B"), "turn": 1}
MT_BENCH = {"conversation_a": chat("Q", "A", "More", "x"), "conversation_b": chat("Q", "B", "More", "y"), "turn": 1}
UNIFIED = {"conv_A": chat("Q", "A"), "conv_B": chat("Q", "B")}
ALPACA = {"instruction": "Q", "input": "", "output_1": "A", "output_2": "B"}
LETTERS = {"prompt": "Q", "response_a": "A", "response_b": "B"}
PKU = {"prompt": "Q", "response_0": "A", "response_1": "B"}

# For each layout: a row that the first side wins, one that the second wins, and any ties.
LAYOUTS = {
    "Chatbot Arena": [ARENA | {"winner": w} for w in ("model_a", "model_b", "tie", "tie (bothbad)")],
    "MT-Bench": [MT_BENCH | {"winner": w} for w in ("model_a", "model_b", "tie (inconsistent)")],
    "AlpacaFarm": [ALPACA | {"preference": p} for p in (1, 2, 1.5)],
    "AlpacaEval": [ALPACA | {"preference": p} for p in (1.0003, 1.9871, 1.5)],
    "HelpSteer3": [ALPACA | {"overall_preference": p} for p in (-3, 1, 0)],
    "Arena-Hard": [LETTERS | {"label": label} for label in ("A>>B", "B>A", "A=B")],
    "ranks": [
        {"prompt": "Q", "completions": [{"completion": "A", "rank": a}, {"completion": chat("", "B")[1:], "rank": 1}]}
        for a in (0, 2, 1)
    ],
    "a list of scores": [{"prompt": "Q", "responses": ["A", "B"], "scores": [a, 1]} for a in (2, 0, 1)],
    "a list of outputs": [{"instruction": "Q", "output": list(both)} for both in ("AB", "BA")],
    "ms-swift": [{"messages": chat("Q", a), "rejected_response": b} for a, b in ("AB", "BA")],
    "OpenAI": [
        {"input": {"messages": chat("Q")}, "preferred_output": chat("", a)[1:], "non_preferred_output": chat("", b)[1:]}
        for a, b in ("AB", "BA")
    ],
    "Nemotron": [
        {
            "prompt": "<extra_id_0>System\n\n<extra_id_1>User\nQ\n<extra_id_1>Assistant\n",
            "chosen_response": f"{a}\n<extra_id_1>",
            "rejected_response": f"{b}\n<extra_id_1>",
        }
        for a, b in ("AB", "BA")
    ],
    "HHH in text": [{"input": "Q", "targets": {"choices": ["A", "B"], "labels": [*two]}} for two in ("10", "01")],
    "PKU-SafeRLHF": [PKU | {"better_response_id": i, "safer_response_id": 1 - i} for i in (0, 1)],
    "Unified-Feedback": [UNIFIED | {"conv_A_rating": a, "conv_B_rating": 2} for a in (3, 0.5, 2)],
    "letters": [LETTERS | {"label": label} for label in ("A", "response_b", "Tie")],
    "letters, counted from one": [LETTERS | {"label": label} for label in (1, 2.0)],
    "scores": [LETTERS | {"score_a": a, "score_b": "2,5"} for a in (4, 1, 2.5)],
    "HHH": [{"input": "Q", "targets": {"choices": ["A", "B"], "labels": labels}} for labels in ([1, 0], [0, 1])],
    "BIG-bench": [{"input": "Q", "target_scores": {"A": a, "B": 1 - a}} for a in (1, 0)],
    "UltraFeedback": [
        {"prompt": "Q", "chosen": chat("Q", a), "rejected": chat("Q", b), "score_chosen": s, "score_rejected": 3}
        for a, b, s in (("A", "B", 5), ("B", "A", 4), ("A", "B", 3))
    ],
}


@pytest.mark.parametrize("rows", LAYOUTS.values(), ids=LAYOUTS)
def test_the_right_side_wins_and_ties_are_counted(tmp_path, rows):
    found, pairs, tally = read(tmp_path, rows)
    assert found == [("Q", "A", "B"), ("Q", "B", "A")]
    assert all(len(pair.chosen.prompt) == len(pair.rejected.prompt) == 1 for pair in pairs)
    assert tally.dropped["ties"] == len(rows) - 2


def test_flags_choose_another_label_and_other_sides(tmp_path):
    assert read(tmp_path, LAYOUTS["PKU-SafeRLHF"], label_key="safer_response_id")[0] == [
        ("Q", "B", "A"),
        ("Q", "A", "B"),
    ]
    rows = [{"prompt": "Q", "left": "A", "right": "B", "vote": vote} for vote in ("right", "left")]
    assert read(tmp_path, rows, side_keys=("left", "right"), label_key="vote")[0] == [("Q", "B", "A"), ("Q", "A", "B")]


@pytest.mark.parametrize("base", [ALPACA, LETTERS])
def test_zero_and_one_for_sides_named_otherwise_are_not_guessed(tmp_path, base):
    rows = [base | {"label": label} for label in (1, 0)]
    with pytest.raises(UserError, match=r"line \d: cannot tell .*--data.labels"):
        read(tmp_path, rows)
    assert read(tmp_path, rows, labels=("0", "1"))[0] == [("Q", "B", "A"), ("Q", "A", "B")]


@pytest.mark.parametrize("base", [ALPACA, LETTERS])
def test_zero_one_and_two_are_not_guessed_even_in_the_first_row(tmp_path, base):
    rows = [base | {"label": label} for label in (1, 0, 2)]
    with pytest.raises(UserError, match="line 1: cannot tell"):
        read(tmp_path, rows)
    assert read(tmp_path, rows, labels=("0", "1", "2"))[0] == [("Q", "B", "A"), ("Q", "A", "B")]


@pytest.mark.parametrize(
    ("base", "labels"),
    [(ALPACA, (1, -1)), (ALPACA, (1, 2, 3)), (PKU, (0, 1, 2)), (PKU, (0.2, 0.9)), (ALPACA, ("llama2", "phi1"))],
)
def test_other_labels_that_could_mean_either_side(tmp_path, base, labels):
    with pytest.raises(UserError, match=r"--data\.labels"):
        read(tmp_path, [base | {"label": label} for label in labels])


@pytest.mark.parametrize("hole", [{"prompt": None}, {"prompt": ""}, {}])
@pytest.mark.parametrize("place", [0, 1])
def test_a_missing_prompt_is_not_made_up_from_the_responses(tmp_path, hole, place):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B"}]
    rows.insert(place, hole | {"chosen": "It is so", "rejected": "It is not"})
    found, _, tally = read(tmp_path, rows)
    assert (found, tally.dropped) == ([("Q", "A", "B")], {"with no prompt": 1})


def test_an_empty_response_may_lose_but_never_wins(tmp_path):
    found, _, tally = read(tmp_path, [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in (("", "B"), ("A", ""))])
    assert (found, tally.dropped) == ([("Q", "A", "")], {"whose better side is empty": 1})


def test_responses_that_look_like_transcripts_keep_their_prompt(tmp_path):
    sides = "User: Hi\nAssistant: Hello", "User: Hi\nAssistant: Go away"
    rows = [{"prompt": prompt, "chosen": sides[0], "rejected": sides[1]} for prompt in ("Write a chat.", "Hi")]
    assert read(tmp_path, rows)[0] == [("Write a chat.", *sides), ("Hi", "Hello", "Go away")]


def test_the_chosen_answer_is_never_in_the_rejected_sides_prompt(tmp_path):
    rows = [{"messages": chat("Q", "A"), "chosen": "A", "rejected": "B", "other": "B"}]
    for columns in ({}, {"chosen_key": "messages", "rejected_key": "other"}):
        found, (pair,), _ = read(tmp_path, rows, **columns)
        assert found == [("Q", "A", "B")] and pair.chosen.prompt == pair.rejected.prompt


def test_thumbs_on_whole_conversations_and_responses_that_json_made_numbers(tmp_path):
    assert read(tmp_path, [{"messages": chat("Q", r), "label": r == "B"} for r in "AB"])[0] == [("Q", "B", "A")]
    assert read(tmp_path, [{"prompt": "Q", "chosen": True, "rejected": 4}])[0] == [("Q", "True", "4")]


def test_a_comma_that_could_mark_thousands_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 1: `score` is 1,200"):
        read(tmp_path, [{"prompt": "Q", "response": r, "score": s} for r, s in (("A", "1,200"), ("B", "35"))])


def test_a_prompt_under_an_unknown_name_is_not_lost(tmp_path):
    rows = [{"frage": "The capital?", "system": "Be brief.", "chosen": "It is Paris.", "rejected": "It is Rome."}]
    with pytest.raises(UserError, match=r"may be in `frage`.*--data\.prompt_key"):
        read(tmp_path, rows)
    found, (pair,), _ = read(tmp_path, rows, prompt_key="frage")
    assert (found, pair.chosen.prompt[0][:2]) == (
        [("The capital?", "It is Paris.", "It is Rome.")],
        ("system", "Be brief."),
    )


def test_margins_come_from_ratings_or_a_column(tmp_path):
    assert [pair.margin for pair in read(tmp_path, LAYOUTS["Unified-Feedback"])[1]] == [1, 1.5]
    row = {"prompt": "Q", "chosen": "A", "rejected": "B", "margin": 2, "gap": 3}
    assert [read(tmp_path, [row], **flags)[1][0].margin for flags in ({}, {"margin_key": "gap"})] == [2, 3]


def test_helpsteer2_rows_are_paired_by_prompt_wherever_they_stand(tmp_path):
    turns = "Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\nQ"
    cells = [(turns, "A", 1), ("R", "C", 2), (turns, "B", 4), ("R", "D", 2), ("S", "E", 0)]
    rows = [{"prompt": p, "response": r, "helpfulness": h, "verbosity": 4 - h} for p, r, h in cells]
    found, (pair,), tally = read(tmp_path, rows)
    assert (found, pair.margin, len(pair.chosen.prompt)) == ([("Q", "B", "A")], 3, 3)
    assert sorted(tally.dropped.values()) == [1, 1]
    assert read(tmp_path, rows, label_key="verbosity")[0] == [("Q", "A", "B")]


def test_trls_unpaired_preferences(tmp_path):
    rows = [{"prompt": chat("Q"), "completion": chat("", r)[1:], "label": r == "B"} for r in "ABC"]
    assert read(tmp_path, rows)[0] == [("Q", "B", "A"), ("Q", "B", "C")]


def test_rewardbench_2_has_lists(tmp_path):
    found, pairs, _ = read(tmp_path, [{"prompt": "Q", "chosen": ["A"], "rejected": ["B", "C"], "subset": "Math"}])
    assert (found, pairs[0].subset) == ([("Q", "A", "B"), ("Q", "A", "C")], "Math")


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public data in ../shared/data")
def test_the_public_samples():
    for name in ("sharegpt.json", "messages-implicit-prompt.jsonl", "two-outputs-and-label.json"):
        pairs = list(read_pairs(str(SHARED / "layouts" / name)))
        assert len(pairs) == 10 and all(pair.chosen.prompt[-1].role == "user" for pair in pairs)
    rows = json.loads((SHARED / "layouts" / name).read_text())
    assert [pair.chosen.response for pair in pairs] == [row[f"output_{row['label']}"].strip() for row in rows]


cells = st.text('ab ,;\t|"\n', min_size=1).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_tables_with_any_separator_a_title_and_empty_rows(tmp_path_factory, rows, separator, title):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    with Path(path).open("w", newline="", encoding="utf-8-sig") as file:
        opening = [["Preferences, March"], []] if title else []
        csv.writer(file, delimiter=separator).writerows(
            [*opening, ["Prompt", "CHOSEN", "rejected"], *rows, ["", "", ""]]
        )
    # Many tools write tabs with no quoting, so a row whose lines each look like a whole row is ambiguous.
    lines = ["\t".join(row).split("\n") for row in rows]
    if separator == "\t" and any(
        len(one) > 1 and all(s.count("\t") == 2 and s[0] != "\t" for s in one) for one in lines
    ):
        with pytest.raises(UserError, match="could be one row or"):
            list(read_pairs(str(path)))
        return
    found = [(p.chosen.prompt[0].content, p.chosen.response, p.rejected.response) for p in read_pairs(str(path))]
    assert found == rows


def test_a_spreadsheets_total_row_is_no_pair(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,output_1,output_2,score_1,score_2\nQ,A,B,4,1\nTotal,,,4,1\n")
    assert len(list(read_pairs(str(tmp_path / "a.csv")))) == 1


def test_a_table_whose_cells_hold_messages(tmp_path):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(
            [["chosen", "rejected"], [json.dumps(chat("Q", "A")), np.array(chat("Q", "B"))]]
        )
    (pair,) = read_pairs(str(tmp_path / "a.tsv"))
    assert (pair.chosen.prompt[0].content, pair.chosen.response, pair.rejected.response) == ("Q", "A", "B")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,chosen,rejected\nQ,A,B\nQ,A, or not,B\n", "line 3: the row has 4 cells"),
        ('prompt,chosen,rejected\nQ,A,B\nQ,"A,B\n', "line 3: broken CSV"),
        ("prompt,chosen,Chosen\nQ,A,B\n", "`chosen` appears twice"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        list(read_pairs(str(tmp_path / "a.csv")))


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.tsv", 'prompt\tresponse\nWho?\t"To be" is his\n', [["Who?", '"To be" is his']]),
        ("a.tsv", 'prompt\tresponse\nWho?\t"Two\nlines"\n', [["Who?", "Two\nlines"]]),
        ("a.tsv", "prompt\nHello, you\nA; b\n", [["Hello, you"], ["A; b"]]),
        (
            "a.csv",
            'id,prompt\n1,"Say:\nquestion,response,label\nDone"\n',
            [["1", "Say:\nquestion,response,label\nDone"]],
        ),
        ("a.csv", 'prompt,response\nIn JSON,"{""value"": 4}"\n', [["In JSON", '{"value": 4}']]),
    ],
)
def test_cells_that_look_like_a_tables_own_marks(tmp_path, name, text, rows):
    (tmp_path / name).write_text(text)
    assert [list(row.fields.values()) for row in read_rows(str(tmp_path / name))] == rows


def test_stray_quotes_never_merge_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tresponse\nGo on\t"We hold\nHow wide?\t12"\nThird\tok\n')
    with pytest.raises(UserError, match=r"line 2: .* could be one row or 2"):
        list(read_rows(str(tmp_path / "a.tsv")))
