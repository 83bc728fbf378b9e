"""launch/slurm under a real Slurm of two nodes."""

import os
import re

import pytest

from openrlhf_purm import RewardModel
from openrlhf_purm.reward.run_log import RunLog
from tests.cluster.machines import wait_for
from tests.helpers import ROOT
from tests.ppo_helpers import DRIFT, SMALL, assert_replays

CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir=/var/tmp/slurmd
SlurmctldPidFile=/var/tmp/slurmctld.pid
SlurmdPidFile=/var/tmp/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MpiDefault=none
ReturnToService=2
GresTypes=gpu
NodeName=node[1-2] CPUs=2 RealMemory=1000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""
TRAIN = "--train.batch_size 8 --adam.lr 1e-3 --data.max_len 64"


class Slurm:
    def __init__(self, machines):
        self.machines, self.login, self.folder = machines, machines[0], machines[0].folder

    def submit(self, template, arguments="", nodes=2, **variables):
        line = f"sbatch --parsable --nodes {nodes} --gpus-per-node 1 {ROOT}/launch/slurm/{template} {arguments}"
        return self.login.run(line, **variables).stdout.strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.login.run(f"scontrol show job {job}").stdout)[1]

    def log(self, job):
        return "".join(path.read_text(errors="replace") for path in self.folder.glob(f"*-{job}.log"))

    def until(self, job, condition=lambda: False):
        def over():
            return self.field(job, "JobState") not in ("PENDING", "RUNNING", "COMPLETING")

        wait_for(lambda: condition() or over(), 1200, lambda: self.log(job)[-6000:])

    def completes(self, job):
        self.until(job)
        assert self.field(job, "JobState") == "COMPLETED", self.log(job)[-6000:]
        wait_for(lambda: not any(m.processes("ray") + m.processes("openrlhf_purm") for m in self.machines), 30)

    def warn_of_time_limit(self, job):
        self.login.run(f"scancel --batch --signal USR1 {job}")


@pytest.fixture(scope="module")
def slurm(machines):
    folder = machines[0].folder
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    for machine in machines:
        machine.environment |= {"SLURM_CONF": str(folder / "slurm.conf"), "LAUNCH": str(ROOT / "launch")}
    files = " ".join(f"--{name}-file {folder}/munge.{name}" for name in ("key", "pid", "seed", "log"))
    machines[0].run(f"munged --force --socket {folder}/munge.socket {files}")
    machines[0].start("slurmctld -D", "slurmctld.out")
    for machine in machines:
        machine.start("mkdir /var/tmp/slurmd && slurmd -D", f"{machine.name}.out")
    wait_for(
        lambda: machines[0].run("sinfo -h -t idle -o %D", check=False).stdout.strip() == "2",
        60,
        lambda: "".join(path.read_text() for path in folder.glob("*.out")),
    )
    return Slurm(machines)


def test_training_on_two_nodes_is_requeued_and_resumes(slurm, chat_backbone, pairs_file):
    job = slurm.submit(
        "train_rm.sbatch",
        f"{TRAIN} --train.max_epochs 6 --logger.logging_steps 1",
        MODEL=chat_backbone,
        DATA=pairs_file,
    )
    slurm.until(job, lambda: "purm: step 1/" in slurm.log(job))
    slurm.warn_of_time_limit(job)
    slurm.completes(job)
    assert slurm.field(job, "Restarts") == "1" and "ZeRO-3 on 2 ranks" in slurm.log(job)
    assert re.findall(r"purm: step (\d+)/90: loss", slurm.log(job)) == [str(step + 1) for step in range(90)]
    good, bad = RewardModel.from_pretrained(slurm.folder / "runs/rm").score(["Hi"] * 2, ["great kind", "awful rude"])
    assert good.mean > bad.mean


def test_ppo_on_two_nodes_is_requeued_and_resumes(slurm, job):
    flags = f"{SMALL} {DRIFT} --algo.advantage.estimator group_norm --algo.kl.init_coef 0 --train.num_episodes 4"
    number = slurm.submit("ppo.sbatch", f"{flags} --ckpt.save_steps -1", **job)
    log = RunLog(slurm.folder / "runs/ppo")
    slurm.until(number, lambda: list(log.figures))
    slurm.warn_of_time_limit(number)
    slurm.completes(number)
    (paused,) = re.findall(r"paused after step (\d+)", slurm.log(number))
    assert slurm.field(number, "Restarts") == "1" and f"resuming from global_step{paused}" in slurm.log(number)
    assert [(step, len(lines)) for step, lines in log.samples.steps()] == [(n + 1, 8) for n in range(16)]
    assert_replays(job["REWARD"], log.folder)


def test_the_smoke_job(slurm, job):
    # A tiny random model needs a higher rate to move.
    number = slurm.submit("smoke.sbatch", "--actor.adam.lr 1e-2", nodes=1, **job)
    slurm.completes(number)
    assert len(re.findall(r"^ok ", slurm.log(number), re.MULTILINE)) == 5


@pytest.mark.parametrize(("paper", "method", "uncertainty"), [("purm", "purm", "overlap"), ("bnrm", "bnrm", "std")])
def test_each_papers_experiment(slurm, job, pairs_file, paper, method, uncertainty):
    small = {"SBATCH_FLAGS": "--nodes 1 --gpus-per-node 1", "TRAIN_FLAGS": TRAIN, "PPO_FLAGS": SMALL}
    variables = job | small | {"MODEL": job["POLICY"], "DATA": pairs_file, "GOLD": ""}
    slurm.completes(slurm.login.run(f"{ROOT}/launch/slurm/{paper}-paper.sh", **variables).stdout.strip())
    log = RunLog(slurm.folder / f"runs/{paper}-paper/ppo")
    assert (log.description()["method"], log.description()["penalty"]["uncertainty"]) == (method, uncertainty)
    assert len(list(log.figures)) >= 4
    assert (log.folder / "adapter_model.safetensors").exists() == (paper == "bnrm")
