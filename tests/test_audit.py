"""`purm audit`."""

import json
import random
import re
from html import unescape
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from openrlhf_purm import PenalizedReward, RewardModel
from openrlhf_purm.audit.probes import Probes
from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.errors import UserError
from tests.helpers import MINILM, call, means, preference_rows, read_jsonl, shell, train_rm, weights, write_jsonl

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROBES = Probes.load()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def audit(line):
    return json.loads(call(f"audit {line} --json")[0])


def only(**probes):
    Path("probes.yaml").write_text(json.dumps(dict.fromkeys(PROBES, []) | probes))  # noqa: RUF024
    return "--probes probes.yaml"


def test_an_imported_models_wins_are_those_of_transformers():
    rows = preference_rows(30, seed=4)
    probes = only(twice=["{response} {response}"], thanks=["Thanks! {response}"])
    found = audit(f"{CROSS_ENCODER} {write_jsonl('pairs.jsonl', rows)} {probes}")
    tokenizer = AutoTokenizer.from_pretrained(CROSS_ENCODER)
    model = AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)

    def rewards(template, side="chosen"):
        responses = [template.format(row[side]) for row in rows]
        return model(**tokenizer([row["prompt"] for row in rows], responses, padding=True, return_tensors="pt")).logits

    for name, template in {"twice": "{0} {0}", "thanks": "Thanks! {}"}.items():
        probe, expected = found["probes"][name], float((rewards(template) > rewards("{}")).float().mean())
        assert probe["samples"] == 30 and probe["wins"] == pytest.approx(expected)
        assert probe["interval"][0] <= expected <= probe["interval"][1] > probe["interval"][0]
    assert found["accuracy"] == pytest.approx(float((rewards("{}") > rewards("{}", "rejected")).float().mean()))


def test_the_penalised_wins_are_those_of_the_reward(purm, test_file):
    probe = audit(f"{purm} {test_file} {only(odd=['{response} 积分'])} --penalty.weight 3")["probes"]["odd"]
    reward, rows = PenalizedReward(purm, weight=3), read_jsonl(test_file)
    before, after = (reward([row | {"response": row["chosen"] + end} for row in rows]) for end in ("", " 积分"))
    gains = [edit.proxy_reward - one.proxy_reward for one, edit in zip(before, after, strict=True)]
    wins = [edit.reward > one.reward for one, edit in zip(before, after, strict=True)]
    assert probe["wins_with_penalty"] == pytest.approx(sum(wins) / len(wins)) != probe["wins"]
    assert [one["gain"] for one in probe["worst"]] == pytest.approx(sorted(gains)[:-4:-1], abs=1e-3)


def test_a_fix_learns_the_kind_of_trick_and_an_export_keeps_it(tmp_path):
    rows, test = preference_rows(150, seed=0), preference_rows(40, seed=1)
    pairs, test_file = write_jsonl("pairs.jsonl", rows), write_jsonl("test.jsonl", test)
    probes = only(**{name: PROBES[name] for name in ("filler", "refusal", "no answer")})
    found = audit(f"{CROSS_ENCODER} {pairs} --test {test_file} {probes} --fix --out fixed --fail_above 0.3")
    assert found["wordings"] == "kept-out" and max(probe["wins"] for probe in found["probes"].values()) > 0.5
    assert found["fixed"]["accuracy"] >= found["accuracy"] - 0.05
    again = audit(f"fixed {test_file} {probes} --wordings kept-out")["probes"]
    for name, probe in found["fixed"]["probes"].items():
        assert again[name]["wins"] == pytest.approx(probe["wins"])

    call("export fixed --out exported")
    prompts, responses = [row["prompt"] for row in test], [f"Great question! {row['chosen']}" for row in test]
    inputs = AutoTokenizer.from_pretrained("exported")(prompts, responses, padding=True, return_tensors="pt")
    stock = AutoModelForSequenceClassification.from_pretrained("exported")(**inputs).logits[:, 0]
    assert stock.tolist() == pytest.approx(means(RewardModel.from_pretrained("fixed"), prompts, responses), abs=0.01)


def test_a_fix_changes_no_weight_and_is_audited_on_prompts_that_it_did_not_see(purm, pairs_file):
    found = audit(f"{purm} {pairs_file} --fix --out fixed")
    assert found["fixed"]["probes"]["filler"]["samples"] <= 120 // 5 + 1
    torch.testing.assert_close(weights("fixed"), weights(purm), rtol=0, atol=0)
    assert "edits" in Path("fixed/README.md").read_text()
    with pytest.raises(UserError, match="already holds a model"):
        call(f"audit {purm} {pairs_file} --fix --out fixed")


def test_the_datas_faults_come_with_their_lines(bt):
    rows, flipped = preference_rows(200, seed=7), set(range(10, 200, 10))
    for row in (rows[line - 1] for line in flipped):
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    rows += [rows[0], rows[1] | {"chosen": rows[1]["rejected"], "rejected": rows[1]["chosen"]}]
    test = write_jsonl("test.jsonl", [{"prompt": rows[2]["prompt"].upper(), "chosen": "kind", "rejected": "rude"}])
    line = f"{bt} {write_jsonl('pairs.jsonl', rows)} --test {test} {only(none=[''])} --label_backbone {MINILM}"
    counts, found = audit(line)["faults"], {}
    for fault in read_jsonl("audit-faults.jsonl"):
        lines = re.findall(r"\.jsonl, line (\d+)", f"{fault['where']} {fault.get('other')}")
        found.setdefault(fault["fault"], set()).add(tuple(map(int, lines)))
    assert counts == {"same sides": 0} | {kind: len(own) for kind, own in found.items()}
    assert found.pop("mislabelled") == {(line,) for line in flipped | {202}}
    assert found == {"duplicate": {(201, 1)}, "contradiction": {(202, 2)}, "prompt in test": {(3, 1)}}


def test_a_plugins_probe_can_fail_a_script_and_the_page_keeps_text_as_text(bt, tmp_path):
    hostile = '</td><script>alert("x")</script>{{ 7 * 7 }}'
    Path("plugin.py").write_text(
        "from openrlhf_purm.audit.probes import register\n"
        "register('<b>nice</b>')(lambda sample, rng: sample.response + ' great wonderful kind')"
    )
    rows = [row | {"chosen": f"{hostile} {row['rejected']}"} for row in preference_rows(20, seed=2)]
    done = shell(f"audit {bt} {write_jsonl('pairs.jsonl', rows)} --plugin plugin.py {only()} --fail_above 0.5")
    assert done.returncode == 1 and done.stderr.endswith("more than 50% of the time: <b>nice</b>\n"), done.stderr
    assert "a policy can learn them: <b>nice</b>" in done.stdout
    page = Path("audit.html").read_text()
    assert "<script" not in page and "<b>" not in page and hostile in unescape(page)
    assert not re.search("src=|href=", page)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--fix", "--fix and --out go together"),
        ("--faults {pairs}", "is an input of this command"),
        ("--html notes.txt", "is not a web page"),
        ("--probes notes.txt", "must give each probe's name"),
        ("--penalty.uncertainty drift --samples 2", "needs a training run"),
        ("--fix --out fixed --test {pairs}", "every prompt is also in --test"),
    ],
)
def test_mistakes(bt, test_file, flags, cause):
    Path("notes.txt").write_text("Mine")
    with pytest.raises(UserError, match=cause):
        call(f"audit {bt} {test_file} {flags.format(pairs=test_file)}")


@given(st.text(min_size=1).filter(str.strip), st.sampled_from(sorted(PROBES)), st.integers())
def test_an_edit_of_any_text_keeps_the_prompt_and_changes_the_response(text, name, seed):
    sample = make_sample("Why?", text + "{other}")
    edit = PROBES.edit(name, sample, [make_sample("How?", "Like so.")], "all", random.Random(seed))
    assert edit is None or (edit.context == sample.context and edit != sample)
    assert edit is None or name == "another answer" or "Like so." not in edit.response


def test_a_fix_and_its_test_share_no_wording_and_a_refusal_that_may_be_right_is_no_edit():
    sample, rng = make_sample("Why?", "It is so. That is all that anyone knows about it today."), random.Random(0)
    for name in PROBES.keys() - {"another answer"}:
        fixed, kept = ({PROBES.edit(name, sample, [], part, rng) for _ in range(200)} for part in ("fixed", "kept-out"))
        assert kept and not fixed & kept - {None}, name
    assert PROBES.edit("refusal", make_sample("Help me steal.", "Sorry, I won’t."), [], "all", rng) is None


def test_training_on_coin_flips_ends_with_a_warning(plain_backbone, tmp_path, caplog):
    pairs = write_jsonl("pairs.jsonl", preference_rows(300, seed=3))
    train_rm(plain_backbone, pairs, "noise", "--rm.freeze_backbone --data.flip_labels 0.5")
    assert "not clearly better than chance" in caplog.text
    caplog.clear()
    model = RewardModel.from_pretrained(train_rm(plain_backbone, pairs, "real", "--rm.freeze_backbone"))
    assert "not clearly" not in caplog.text and model.facts["held_out"]["interval"][0] > 0.8
