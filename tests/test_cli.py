"""The commands as a user meets them."""

import json
import re
import subprocess
import sys
from dataclasses import fields, is_dataclass
from typing import get_type_hints

import pytest
from tyro._docstrings import get_field_docstring

from openrlhf_purm import PenalizedReward
from openrlhf_purm.cli.flags import parse, parse_known
from openrlhf_purm.cli.main import COMMANDS
from openrlhf_purm.errors import UserError
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.training.config import TrainConfig
from tests.helpers import PURM, ROOT, call, shell, write_jsonl


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_does_not_load_torch(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", PURM, *command.split(), "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "usage" in done.stdout
    assert " torch\n" not in done.stderr


def fields_of(schema, prefix="--"):
    types = get_type_hints(schema)
    for field in fields(schema):
        if is_dataclass(group := types[field.name]):
            yield from fields_of(group, f"{prefix}{field.name}.")
        else:
            yield f"{prefix}{field.name}", get_field_docstring(schema, field.name, ())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_help(command, monkeypatch):
    schemas = []
    monkeypatch.setattr("tyro.cli", lambda schema, **_: schemas.append(schema) or sys.exit())
    with pytest.raises(SystemExit):
        call(command)
    flags = dict(fields_of(*schemas))
    assert flags and [flag for flag, text in flags.items() if not text] == []


def test_score_prints_a_line_for_each_row_in_order(purm, tmp_path):
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "awful"}]
    rows = [{"prompt": "Hi", "response": "word " * 300}, {"messages": messages}, {"prompt": "", "response": ""}]
    done = shell(f"score {purm} {write_jsonl(tmp_path / 'rows.jsonl', rows)} --penalty.weight 2")
    expected = PenalizedReward(purm, weight=2)(["Hi", "Why?", ""], ["word " * 300, "awful", ""])
    for line, reward in zip(map(json.loads, done.stdout.splitlines()), expected, strict=True):
        assert (line["mean"], line["uncertainty"], line["reward"]) == pytest.approx(
            (reward.proxy_reward, reward.uncertainty, reward.reward), abs=1e-4
        )
    assert "method purm, uncertainty posterior, λ = 2" in done.stderr
    assert "3 rows, of which 1 were over 128 tokens" in done.stderr


def test_eval_as_a_table_and_as_json(purm, pairs_file, test_file):
    results = json.loads(call(f"eval {purm} {pairs_file} {test_file} --json")[0])
    assert [figures["pairs"] for figures in results.values()] == [120, 60]
    assert {"accuracy", "nll", "ece"} < results[test_file].keys()
    (table,) = call(f"eval {purm} {test_file}")
    assert test_file in table and f"{results[test_file]['nll']:.3f}" in table


def test_the_command_line_beats_a_config_file_which_beats_a_preset(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "preset: bnrm-paper\nmodel: {model_name_or_path: m}\ndata.dataset: d\nckpt: {output_dir: o, overwrite: true}\n"
        "adam: {lr: 1e-4}\ntrain: {max_epochs: 5}\nrm: {options: {factors: 8}, freeze_backbone: false}"
    )
    config = parse(TrainConfig, "train", f"--train.max_epochs 7 --config {tmp_path / 'a.yaml'}".split(), "train")
    assert (config.rm.method, config.adam.lr, config.train.max_epochs) == ("bnrm", 1e-4, 7)
    assert (config.rm.options, config.rm.freeze_backbone, config.ckpt.overwrite) == ({"factors": "8"}, False, True)


def test_a_later_config_file_wins_and_can_turn_a_presets_switch_off(tmp_path):
    (tmp_path / "a.yaml").write_text("preset: purm-paper\nreward.model_name_or_path: a\nckpt.output_dir: o")
    (tmp_path / "b.yaml").write_text("reward: {model_name_or_path: b}\npenalty: {raw_units: false}")
    config = parse(PPOConfig, "ppo", f"--config {tmp_path / 'a.yaml'} --config {tmp_path / 'b.yaml'}".split(), "reward")
    assert (config.reward.model_name_or_path, config.penalty.weight, config.penalty.raw_units) == ("b", 10, False)


def test_a_baseline_takes_a_papers_recipe_without_its_methods_options():
    line = "--model.model_name_or_path m --data.dataset d --ckpt.output_dir o --preset purm-paper --rm.method bt"
    config = parse(TrainConfig, "train", line.split(), "train")
    assert (config.rm.method, config.rm.options, config.data.template) == ("bt", {}, "question-answer")


def test_ppo_hands_other_flags_to_openrlhf_whether_typed_or_from_a_file(tmp_path):
    (tmp_path / "a.yaml").write_text("reward: {model_name_or_path: rm, clip_range: [-5, 5]}")
    line = f"--config {tmp_path / 'a.yaml'} --preset purm-paper --train.colocate_all"
    line += " --ckpt.output_dir o --actor.adam.lr=1e-6"
    config, rest = parse_known(PPOConfig, "ppo", line.split(), "reward")
    penalty = config.penalty
    assert (penalty.uncertainty, penalty.weight, penalty.raw_units) == ("overlap", 10, True)
    assert penalty.options == {"window": "1000000"}
    assert rest == ["--reward.clip_range", "-5", "5", "--train.colocate_all", "--actor.adam.lr=1e-6"]


TRAIN = "train --model.model_name_or_path {base} --ckpt.output_dir {tmp}/out --data.dataset"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("scroe", "there is no command `scroe`"),
        ("score {rm} missing.jsonl", "missing.jsonl does not exist"),
        ("score {rm} {pairs}", "line 1: there is no `response`"),
        ("score {rm} {pairs} --penalty.weight -1", "--penalty.weight"),
        ("score {rm} {pairs} --preset mine", "--preset mine is unknown"),
        ("eval {rm} {pairs} --config {tmp}/nothing.yaml", "nothing.yaml"),
        (TRAIN + " {pairs} --rm.method pumr", "--rm.method pumr is unknown"),
        (TRAIN + " {pairs} --ds.ring_attn_size 2", "--ds.ring_attn_size"),
        ("serve --reward.model_name_or_path {base} --port 0", "has no reward head"),
        ("ppo --reward.model_name_or_path {base} --ckpt.output_dir {tmp}/out", "has no reward head"),
    ],
)
def test_a_mistake_gets_a_few_lines_that_name_it(line, cause, purm, chat_backbone, pairs_file, tmp_path):
    done = shell(line.format(rm=purm, base=chat_backbone, pairs=pairs_file, tmp=tmp_path))
    assert done.returncode != 0 and done.stdout == ""
    assert cause in done.stderr
    assert "Traceback" not in done.stderr and len(done.stderr.splitlines()) < 15


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("score {rm} {run}/samples.jsonl --penalty.uncertainty drift", "needs a training run"),
        ("score {rm} {run}/samples.jsonl --penalty.wieght 1", "there is no flag --penalty.wieght"),
        ("eval {rm} {pairs} --penalty.uncertainty drift", "needs a training run"),
        ("eval {base} {pairs}", "has no reward head"),
        ("eval {tmp}/nothing {pairs}", "/nothing"),
        (TRAIN + " {pairs} --data.chosen_key better", "there is no `better`"),
        (TRAIN + " {pairs} --rm.options factors 8", "purm has no option `factors`"),
        ("report {tmp}", "is not a run of `purm ppo`"),
    ],
)
def test_a_mistake_raises_a_short_user_error(line, cause, purm, chat_backbone, pairs_file, tmp_path):
    """In this process, since each would spend most of its time importing torch."""
    with pytest.raises(UserError, match=re.escape(cause)) as error:
        call(line.format(rm=purm, base=chat_backbone, pairs=pairs_file, tmp=tmp_path, run=ROOT / "tests/formats/run-1"))
    assert len(str(error.value).splitlines()) < 5
