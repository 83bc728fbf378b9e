"""The samples of a resumed `purm ppo` get the same rewards from Python, over HTTP and in TRL, with each penalty on."""

import pytest
from transformers import TrainerState

from openrlhf_purm.integrations.trl import reward_function
from openrlhf_purm.plugins import add_plugin
from openrlhf_purm.reward.run_log import RunLog
from tests.helpers import ROOT, preference_rows, server, write_jsonl
from tests.ppo_helpers import PROMPTS, SAMPLES, Watched, assert_replays, scalars

PLUGIN = ROOT / "examples/mahalanobis.py"
PENALTIES = [
    {"uncertainty": "mahalanobis", "slack": 0.1, "shaping": "excess", "trusted": 0},
    {"uncertainty": "overlap", "window": 150, "shaping": "par", "reference": True},
    {"uncertainty": "drift", "drift_origin": 8, "weight": 0.5, "models": 2},
    {"uncertainty": "std", "raw_units": True},
    {"uncertainty": "posterior", "shaping": "par"},
]


def conversation(line):
    ending = {} if line["finished"] else {"finish_reason": "length"}
    return [{"role": "user", "content": line["prompt"]}, {"role": "assistant", "content": line["response"]} | ending]


@pytest.mark.long
@pytest.mark.parametrize("penalty", PENALTIES, ids=lambda penalty: penalty["uncertainty"])
def test_every_door_gives_the_same_rewards_across_a_resume(penalty, base, purm, bt, tmp_path):
    penalty, out = dict(penalty), tmp_path / "out"
    several = penalty.pop("models", 1) > 1
    models, weights = ({"helpful": purm, "safe": bt}, [1, 0.5]) if several else ({"purm": purm}, [1])
    if "reference" in penalty:
        rows = [
            {"prompt": f"Question {n % 8}?", "response": row["chosen"]} for n, row in enumerate(preference_rows(120, 3))
        ]
        penalty["reference"] = write_jsonl(tmp_path / "reference.jsonl", rows)
    flags = " ".join(f"--penalty.{name} {'' if value is True else value}" for name, value in penalty.items())
    flags += f" --plugin {PLUGIN} --reward.model_name_or_path {','.join(map('='.join, models.items()))}"
    flags += f" --reward.model_weight {' '.join(map(str, weights))}"

    line = (
        f"{base} {flags} --ckpt.output_dir {out} --algo.advantage.estimator rloo --ckpt.save_steps 2 --ckpt.load_enable"
    )
    Watched(line, tmp_path / "first.log").succeeded()
    if stateful := penalty["uncertainty"] != "std":
        Watched(f"{line} --train.num_episodes 2", tmp_path / "second.log").succeeded()
    steps = [lines for _, lines in RunLog(out).samples.steps()]
    assert len(steps) == (6 if stateful else 3)
    expected = [pytest.approx([line["reward"] for line in lines], abs=2e-3, rel=1e-3) for lines in steps]
    assert not several or "train/safe/uncertainty" in scalars(out)

    add_plugin(str(PLUGIN))
    assert_replays(models, out, model_weight=weights, **penalty)

    found, waiting = [], [line for lines in steps for line in lines]
    for part in (waiting[:19], waiting[19:]):  # One at a time, as stock OpenRLHF asks, with a restart inside a step.
        with server(f"{flags} --block_size {PROMPTS * SAMPLES}") as client:
            found += [
                client.post("/get_reward", json={"messages": [conversation(one)]}).json()["rewards"][0] for one in part
            ]
    assert [found[first : first + 8] for first in range(0, len(found), 8)] == expected

    found, state = [], TrainerState()
    for number, lines in enumerate(steps):
        if number in (0, 2):
            state.save_to_json(tmp_path / "state.json")
            state = TrainerState.load_from_json(tmp_path / "state.json")
            function = reward_function(models, model_weight=weights, **penalty)
        prompts, completions = zip(
            *((messages[:1], messages[1:]) for messages in map(conversation, lines)), strict=True
        )
        found.append(function(prompts, completions, trainer_state=state))
    assert found == expected


def test_requests_can_name_their_step_and_mark_an_evaluation(purm):
    def ask(client, response, **fields):
        return client.post("/get_reward", json={"query": [response], "prompts": [""]} | fields).json()["extra_logs"]

    with server(f"--reward.model_name_or_path {purm} --penalty.uncertainty excess --penalty.trusted 0") as client:
        low, high = (ask(client, words, step=7)["proxy_reward"][0] for words in ("awful rude", "great kind"))
        ask(client, "awful awful", step=7, training=False)
        assert high > low
        assert ask(client, "great kind", step=8)["penalty"] == pytest.approx([0.2 * ((high - low) / 2) ** 2], abs=1e-4)
