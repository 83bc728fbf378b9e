"""launch/ray on a cluster of two nodes, and stock OpenRLHF against a server on another machine."""

import time

import pytest

from openrlhf_purm.ppo.cpu import private_copy
from openrlhf_purm.reward.run_log import RunLog
from openrlhf_purm.serving import reward_func
from tests.cluster.machines import wait_for
from tests.helpers import ROOT
from tests.ppo_helpers import DRIFT, SMALL, assert_replays

PPO = f"{ROOT}/launch/ray/ppo.sh {SMALL} {DRIFT} --algo.advantage.estimator reinforce --algo.kl.init_coef 0"
ELSEWHERE = "--reward.node_label role=reward --gold.node_label role=reward"


@pytest.fixture(scope="module")
def cluster(machines):
    head, other = machines
    head.start(f"{ROOT}/launch/ray/start.sh", "head.log", GPUS="2", CPUS="3", NODE_IP=head.address)
    wait_for(lambda: "Ray runtime started" in (head.folder / "head.log").read_text(), 120)
    other.start(f"{ROOT}/launch/ray/start.sh --labels role=reward", "other.log", GPUS="3", CPUS="0", HEAD=head.address)
    wait_for(lambda: "Ray runtime started" in (head.folder / "other.log").read_text(), 120)
    return machines


def test_the_cluster_wants_a_token_and_takes_jobs_on_loopback_only(cluster):
    head, other = cluster
    refused = head.run("ray job list --address http://127.0.0.1:8265", check=False, HOME="/var/tmp")
    assert refused.returncode and "token" in refused.stderr
    assert other.run(f": </dev/tcp/{head.address}/8265", check=False).returncode


def test_a_job_gets_its_arguments_whole_and_the_plugin_from_the_submitter(cluster):
    program = "import sys, importlib.util as u; print(sys.argv[1:], u.find_spec('openrlhf_purm').origin)"
    done = cluster[0].run(f"""{ROOT}/launch/ray/submit.sh python -c "{program}" '$(id) "a" b'""")
    assert """['$(id) "a" b']""" in done.stdout and "/py_modules_files/" in done.stdout


def test_more_gpus_than_the_cluster_has_are_refused(cluster, job):
    done = cluster[0].run(
        f"{PPO} {ELSEWHERE} --rollout.micro_batch_size 1 --dry-run", check=False, **job, GPUS="4", OUT="large"
    )
    assert done.returncode and "needs 8 GPUs (policy 4, reward and gold 4), and there are 5" in done.stdout
    assert not (cluster[0].folder / "large").exists()


def test_stock_openrlhf_trains_against_the_server_and_stops_when_it_is_gone(cluster, job):
    head, other = cluster
    serve = f"purm serve --reward.model_name_or_path {job['REWARD']} --gold.model_name_or_path {job['GOLD']}"
    other.start(f"{serve} --host {other.address}", "server.log", PURM_TOKEN="s3cret-token")
    other_door = {"PURM_URL": f"http://{other.address}:5000/get_reward", "PURM_TOKEN": "s3cret-token"}
    without_cuda = {"PYTHONPATH": str(private_copy.prepare()), "OPENRLHF_VLLM_MODULE": "openrlhf_purm.ppo.cpu.engine"}
    head.start("ray start --block --head --port 7000 --num-gpus 2 --num-cpus 3 --disable-usage-stats "
               f"--node-ip-address {head.address} --include-dashboard false --min-worker-port 0 --max-worker-port 0",
               "stock-ray.log", **other_door, **without_cuda)  # fmt: skip
    wait_for(lambda: "Ray runtime started" in (head.folder / "stock-ray.log").read_text(), 120)
    training = head.start(
        f"python -m openrlhf.cli.train_ppo_ray {SMALL} --actor.model_name_or_path {job['POLICY']} "
        f"--reward.remote_url {reward_func.__file__} --data.prompt_dataset {job['PROMPTS']} --data.input_key prompt "
        "--data.apply_chat_template --algo.advantage.estimator rloo --algo.kl.init_coef 0 --train.num_episodes 1000 "
        "--actor.num_gpus_per_node 1 --vllm.num_engines 1 --vllm.sync_backend gloo --ds.param_dtype fp32 "
        f"--ds.attn_implementation sdpa --logger.tensorboard_dir {head.folder}/stock/tensorboard",
        "stock.log",
        RAY_ADDRESS=f"{head.address}:7000",
        PYTHONUNBUFFERED="1",
        **without_cuda,
    )
    log = head.folder / "stock.log"

    def reached(step):
        wait_for(lambda: f"Global step {step}:" in log.read_text() or training.poll(), 400)
        assert training.poll() is None, log.read_text()[-5000:]

    reached(3)
    (server,) = other.processes("bin/purm serve")
    server.kill()
    steps = log.read_text().count("Global step")
    other.start(f"{serve} --host {other.address}", "server.log", PURM_TOKEN="s3cret-token")
    reached(steps + 3)  # It waited for the server to come back.

    wait_for(lambda: other.processes("bin/purm serve"), 10)[0].kill()
    assert training.wait(60)
    assert "RewardServiceError" in log.read_text() and "Connection refused" in log.read_text()
    assert "s3cret-token" not in log.read_text() + (head.folder / "server.log").read_text()
    for process in head.processes("ray start --block --head --port 7000"):
        process.terminate()
    (line,) = (line for line in log.read_text().splitlines() if "Global step 3:" in line)
    assert all(f"'{name}'" in line for name in ("proxy_reward", "uncertainty", "penalty", "gold_reward"))


def test_ppo_outlives_its_workers_on_the_other_node_and_stops_when_that_node_is_lost(cluster, job):
    head, other = cluster
    out, log = head.folder / "ppo", head.folder / "ppo.log"
    flags = f"{ELSEWHERE} --reward.num_workers 2 --gold.fraction 1 --train.num_episodes 1000"
    training = head.start(f"{PPO} {flags}", "ppo.log", **job, GPUS="1", OUT="ppo")

    def steps_later(count):
        wanted = len(list(RunLog(out).figures)) + count
        wait_for(lambda: len(list(RunLog(out).figures)) >= wanted or training.poll() is not None, 400)
        assert training.poll() is None, log.read_text()[-5000:]

    steps_later(2)
    workers = other.processes("ray::RewardWorker")
    assert len(workers) == 2 and not head.processes("ray::RewardWorker")
    workers[0].kill()
    steps_later(2)
    for worker in other.processes("ray::RewardWorker") + other.processes("ray::GoldWorker"):
        worker.kill()
    steps_later(3)
    wait_for(lambda: "gold_reward" in list(RunLog(out).figures)[-1], 120)

    other.power_off()
    start = time.monotonic()
    assert training.wait(120)
    print(f"the job stopped {time.monotonic() - start:.0f} s after its reward node was lost")
    assert time.monotonic() - start < 60
    assert "purm: error: the reward workers died" in log.read_text()
    steps = list(RunLog(out).samples.steps())
    episode = [8, 8, 8, 8, 2]  # Seventeen prompts, with two samples each.
    assert [(step, len(lines)) for step, lines in steps] == [(n + 1, episode[n % 5]) for n in range(len(steps))]
    assert_replays(job["REWARD"], out)
