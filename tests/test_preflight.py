"""What `purm ppo` refuses or corrects before it starts anything. Dry runs, in this process."""

import json
import shlex
import socket
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from openrlhf_purm.cli.flags import parse_known
from openrlhf_purm.errors import UserError
from openrlhf_purm.ppo.checkpoints import Best
from openrlhf_purm.ppo.cluster import Cluster, check_version
from openrlhf_purm.ppo.plan.config import PPOConfig
from openrlhf_purm.ppo.plan.placement import Node, shortage
from openrlhf_purm.reward.run_log import RunLog
from tests.helpers import call, write_jsonl

GOLD_BESIDE = "--gold.model_name_or_path G --gold.node_label a=b"


@pytest.fixture
def read(base, tmp_path):
    Cluster.prepare(None)
    from openrlhf_purm.ppo.openrlhf.job import Job

    def read(flags):
        config, rest = parse_known(PPOConfig, "ppo", shlex.split(f"{base} --ckpt.output_dir {tmp_path} {flags}")[1:])
        return Job(config, rest, cuda=False)

    return read


@pytest.fixture
def prompts(read, tmp_path):
    def prompts(name, content, flags):
        (tmp_path / name).write_text(content, "utf-8")
        return read(f"--data.prompt_dataset {tmp_path / name} {flags}").read_data().training

    return prompts


@pytest.mark.parametrize(
    ("flags", "kl"),
    [
        ("", 0.1),
        ("--algo.kl.init_coef 0.02", 0.02),
        ("--penalty.weight 0", 0.01),
        ("--penalty.uncertainty excess", 0.04),
        ("--penalty.trusted 1", 0.04),
        ("--penalty.uncertainty drift", 0.01),
        ("--reward.model_weight 0", 0.01),
        ("--penalty.raw_units", 0.01),
        ("--algo.kl.use_loss", 0.01),
        ("--preset purm-paper", 0.01),
    ],
)
def test_a_tuned_penalty_brings_its_kl_term_and_all_else_keeps_openrlhfs(base, tmp_path, flags, kl):
    (plan,) = call(f"{base.removesuffix('--algo.kl.init_coef 0')} --ckpt.output_dir {tmp_path} {flags} --dry-run")
    assert json.loads(plan)["kl"] == kl


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--actor.lr 1", "--actor.lr"),
        ("--data.input_key question", "Set --data.input_key to one of: input, label"),
        ("--reward.stop_properly_penalty_coef 0.5", "a cut-off answer"),
        ("--algo.dynamic_filtering_enable", "Set --algo.dynamic_filtering_range"),
        ("--ds.lora.rank 8 --ds.load_in_4bit", "LoRA policy"),
        ("--train.colocate_all --reward.gpus_per_worker 0.5", "leaves 0.4 of each GPU"),
        ("--train.colocate_all --vllm.num_engines 2", "must be 1"),
        ("--train.colocate_all --critic.num_gpus_per_node 2", "must equal --actor's"),
        ("--actor.num_gpus_per_node 3 --rollout.micro_batch_size 1", "must be a multiple of 6"),
        ("--ckpt.path {coded}", "holds the checkpoints of /another/run"),
        ("--ckpt.path {coded}/stock", "holds the checkpoints of another run"),
        ("--ckpt.output_dir {policy} --ckpt.overwrite", "a model that it starts from"),
        ("--actor.model_name_or_path {other}", "has no chat template"),
        ("--data.label_key answer", "has no `answer`"),
        ("--reward.node_label role=reward", "needs a cluster"),
        ("--ds.packing_samples", "there is no GPU here"),
        ("--algo.advantage.estimator rloo --rollout.n_samples_per_prompt 1", "requires n_samples_per_prompt > 1"),
        ("--actor.model_name_or_path {coded}", "--actor.trust_remote_code"),
        ("--gold.model_name_or_path {coded}", "has no reward head"),
        ("--critic.model_name_or_path {other}", "reads the policy's token ids"),
        ("--critic.model_name_or_path {purm}", "as a critic"),
        ("--reward.remote_url http://me:s3cret@127.0.0.1:{closed}/get_reward", "holds a secret"),
        ("--reward.remote_url http://127.0.0.1:{closed}/get_reward", "Start that server first"),
        ("--reward.remote_url a.py --train.agent_func_path b.py", "OpenRLHF ignores --reward.remote_url"),
        ("--ckpt.load_enable --ckpt.disable_ds", "leave out --ckpt.disable_ds"),
    ],
)
def test_refusals(flags, cause, base, purm, chat_backbone, plain_backbone, tmp_path):
    (tmp_path / "stock/_actor").mkdir(parents=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "auto_map": {"AutoModel": "a.B"}}))
    (tmp_path / "owner").write_text("/another/run")
    with socket.socket() as unheard, pytest.raises(UserError) as refusal:
        unheard.bind(("127.0.0.1", 0))
        flags = flags.format(
            coded=tmp_path, purm=purm, policy=chat_backbone, other=plain_backbone, closed=unheard.getsockname()[1]
        )
        call(f"{base} --ckpt.output_dir {tmp_path / 'out'} --dry-run {flags}")
    assert cause in str(refusal.value) and "s3cret" not in str(refusal.value)


def test_a_dry_run_gives_the_plan_and_changes_nothing(base, bt, tmp_path):
    flags = f"--gold.model_name_or_path {bt} --gold.gpus_per_worker 0.6 --gold.num_workers 3 --reward.gpus_per_worker 2"
    (plan,) = map(json.loads, call(f"{base} --ckpt.output_dir {tmp_path / 'out'} {flags} --dry-run"))
    assert plan["gpus"] == {"policy": 1, "critic": 1, "engines": 1, "reward and gold": 5}
    assert not (tmp_path / "out").exists()


def test_a_resumed_run_keeps_the_excess_that_it_began_with(base, tmp_path):
    line = f"{base} --ckpt.output_dir {tmp_path} --dry-run"
    began = json.loads(*call(f"{line} --penalty.uncertainty excess"))
    RunLog(tmp_path).describe(**began)
    assert json.loads(*call(f"{line} --ckpt.load_enable"))["penalty"] == began["penalty"]
    assert json.loads(*call(f"{line} --ckpt.overwrite"))["penalty"]["shaping"] is None


def test_settings_that_are_chosen_for_the_user(read):
    job = read("--reward.normalize_enable --ckpt.max_num 1 --logger.wandb.key s3cret --reward.gpus_per_worker 2")
    config, args = job.plan.config, job._args
    assert args.reward.clip_range[1] == float("inf") and not args.reward.normalize_enable and args.ckpt.max_num == 2
    assert args.logger.wandb.key == "s3cret" and "s3cret" not in str(args)
    assert config.reward.device == "sharded"


@pytest.mark.parametrize(
    ("flags", "nodes", "cause"),
    [
        ("", [(4, 4, {})], None),
        ("", [(3, 8, {})], "needs 4 GPUs (policy 1, critic 1, engines 1, reward and gold 1), and there are 3"),
        ("", [(4, 3, {})], "needs 4 CPUs"),
        ("--reward.gpus_per_worker 4", [(3, 8, {})] * 3, "no room for 1 reward workers of 4 GPUs"),
        ("--reward.node_label a=b", [(8, 8, {"a": "c"})], "nodes labelled a=b"),
        (f"{GOLD_BESIDE} --reward.node_label a=b", [(8, 8, {}), (1, 0, {"a": "b"})], "no room for 1 gold workers"),
        ("--reward.node_label a=b --train.colocate_all", [(1, 8, {}), (1, 0, {"a": "b"})], None),
    ],
)
def test_whether_a_run_fits(read, flags, nodes, cause):
    problem = shortage(read(flags).plan, [Node(*node) for node in nodes])
    assert cause in problem if cause else problem is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"Input": "NA", "Answer": 4}\n\n{"INPUT": "Why; not?", "answer": 5, "note": []}\n'),
        ("a.json", '[{"input": "NA", "answer": 4}, {"input": "Why; not?", "answer": 5}]'),
        ("a.csv", 'My prompts\r\nInput;Answer\r\nNA;4\r\n;\r\n"Why; not?";5\r\n'),
        ("a.TSV", "input\tanswer\nNA\t4\nWhy; not?\t5\n"),
    ],
)
def test_an_oddly_saved_file_of_prompts_reads_as_a_clean_one(prompts, name, content):
    found = [(one.messages[0].content, str(one.label)) for one in prompts(name, content, "--data.label_key answer")]
    assert found == [("NA", "4"), ("Why; not?", "5")]


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("a.csv", 'input\n"Hello, world"\na|b; c\n', "", ["Hello, world"]),
        ("a.csv", ",input\n0,Hello\n", "", ["Hello"]),
        ("a,b.csv", 'task,ok\n"1, 2, 3",False\n', "--data.input_key task", ["1, 2, 3"]),
        ("a.json", '{"input": [{"from": "human", "value": "Hi"}]}', "", ["Hi"]),
        ("a.json", '{"instruction": "Translate.", "input": "Hi"}', "", ["Translate.\n\nHi"]),
        ("a.json", '{"instruction": "Sing.", "input": ""}', "--data.input_key input", ["Sing."]),
        ("a.json", '{"system": "In French.", "prompt": "Hi"}', "--data.input_key prompt", ["In French.", "Hi"]),
    ],
)
def test_the_policy_and_the_reward_get_the_same_first_prompt(prompts, chat_backbone, name, content, flags, expected):
    first = prompts(name, content, flags)[0]
    assert [message.content for message in first.messages] == expected
    messages = [message.as_dict() for message in first.messages]
    tokenizer = AutoTokenizer.from_pretrained(chat_backbone)
    assert first.text == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("a.csv", "input,answer\na,4\nb,007\nc,\nd,None\ne,NA\n", ["4", "007", "", "None", "NA"]),
        ("a.jsonl", '{"input": "a", "answer": "1969-07-20"}\n{"input": "b", "answer": [1]}', ["1969-07-20", [1]]),
        ("a.jsonl", '{"input": "a", "answer": 1}\n' * 20_000 + '{"input": "a", "answer": "x"}', [1] * 20_000 + ["x"]),
    ],
    ids=["a table", "a date", "a late string"],
)
def test_a_label_is_never_retyped(prompts, name, content, labels):
    assert [repr(one.label) for one in prompts(name, content, "--data.label_key answer")] == list(map(repr, labels))


def test_mixed_prompts_come_in_the_order_of_openrlhfs_own_loader(read, tmp_path):
    from openrlhf.datasets.utils import blending_datasets

    files = [write_jsonl(tmp_path / f"{n}.jsonl", [{"input": f"{n} {i}"} for i in range(n)]) for n in (5, 40)]
    job = read(f"--data.prompt_dataset {','.join(files)} --data.prompt_probs 0.25,0.75 --data.max_samples 30")
    quiet = SimpleNamespace(print=str, is_rank_0=bool)
    expected = blending_datasets(",".join(files), "0.25,0.75", quiet, 42, 30)["input"][:30]
    assert [prompt.messages[0].content for prompt in job.read_data().training] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no rows"),
        ('{"input": "a"}\n{"input": null, "id": 2}', "line 2: no `input`"),
        ('{"input": "a"}\n{"inp', "line 2, column 2: broken JSON"),
        ('{"input": "a"}\n{"input": [7]}', "line 2: expected text"),
    ],
)
def test_every_prompt_is_checked_before_the_run(base, tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(UserError, match=cause):
        call(f"{base} --ckpt.output_dir {tmp_path / 'out'} --data.prompt_dataset {tmp_path / 'a.jsonl'} --dry-run")


def test_openrlhfs_flags_are_listed():
    assert "--rollout.n_samples_per_prompt" in call("ppo --help-openrlhf")[0]


def test_another_openrlhf_is_refused():
    with pytest.raises(UserError, match=r"pip install openrlhf==0\.11\.2"):
        check_version("0.11.1")


def test_the_best_policy_is_replaced_only_by_a_better_and_whole_one(tmp_path):
    def save(folder):
        folder.mkdir()

    gold = {1: 2.0, 2: 1.0, 3: 3.0, 4: 3.0}.get
    Best(tmp_path).offer(1, "gold", gold, save)
    Best(tmp_path).offer(2, "gold", gold, save)
    with pytest.raises(ZeroDivisionError):
        Best(tmp_path).offer(3, "gold", gold, lambda folder: (save(folder), 1 / 0))
    assert json.loads((tmp_path / "best/best.json").read_text())["step"] == 1
    Best(tmp_path).offer(4, "gold", gold, save)
    assert json.loads((tmp_path / "best/best.json").read_text())["step"] == 4
    assert [path.name for path in tmp_path.iterdir()] == ["best"]
