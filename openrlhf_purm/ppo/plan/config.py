"""What `purm ppo` adds to OpenRLHF's own flags."""

from dataclasses import dataclass, field
from pathlib import Path

from openrlhf_purm.errors import require
from openrlhf_purm.memory.config import PlanConfig
from openrlhf_purm.model.config import SHARDED, RuntimeConfig
from openrlhf_purm.reward.config import GoldConfig, JudgeConfig, PenaltyConfig, ProxyConfig


@dataclass(frozen=True, kw_only=True)
class Workers(RuntimeConfig):
    model_name_or_path: str | None = None
    num_workers: int | None = None
    """The number of copies of the model. The default is 1. Under --train.colocate_all, the reward model defaults to one
    copy per shared GPU. If gold or a judge shares the GPUs too, it gets half of them, and gold the other half."""
    gpus_per_worker: float | None = None
    """The GPUs for each copy: by default 1, or 0.1 under --train.colocate_all. 0 means the CPU, and more than 1 shards
    the model. For an endpoint, or a judge in a Python file, the default is 0."""
    node_label: str | None = None
    """KEY=VALUE. Place the workers only on nodes that were given this label with `ray start --labels`."""
    timeout: float = 900
    """A worker is restarted if one forward pass takes longer than this many seconds."""

    def __post_init__(self) -> None:
        require(
            (self.num_workers is None or self.num_workers > 0) and self.timeout > 0,
            "num_workers and timeout must be positive",
        )
        share = self.share(colocated=False)
        require(
            0 <= share <= 1 or (share > 1 and share % 1 == 0),
            "gpus_per_worker must be a fraction from 0 to 1, or a whole number",
        )
        require(self.node_label is None or "=" in self.node_label, "node_label must be KEY=VALUE")
        if self.device == "auto" and not 0 < share <= 1:
            object.__setattr__(self, "device", SHARDED if share else "cpu")

    @property
    def count(self) -> int:
        return (self.num_workers or 1) if self.model_name_or_path else 0

    @property
    def labels(self) -> dict[str, str]:
        return dict([self.node_label.split("=", 1)]) if self.node_label else {}

    @property
    def joins_group(self) -> bool:
        """Whether --train.colocate_all puts these workers on the GPUs that it shares."""
        return not self.node_label and self.share(colocated=True) < 1

    @property
    def needs_gpu(self) -> bool:
        return True

    def bundles(self, count: int) -> list[int]:
        """Returns, for each worker, the index of its GPU among `count` shared GPUs."""
        return [index % count for index in range(self.count)] if self.joins_group else []

    def share(self, colocated: bool) -> float:
        default = 0.0 if not self.needs_gpu else 0.1 if colocated and not self.node_label else 1.0
        return default if self.gpus_per_worker is None else self.gpus_per_worker


@dataclass(frozen=True, kw_only=True)
class RewardWorkers(ProxyConfig, Workers):
    restart_seconds: float = 35
    """How many seconds to wait for a dead reward worker to restart, when no other one is alive."""


@dataclass(frozen=True, kw_only=True)
class GoldWorkers(GoldConfig, Workers):
    fraction: float = 1.0
    """The fraction of each training step's prompts whose samples gold scores. Evaluations are always scored in full."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Workers.__post_init__(self)
        require(0 <= self.fraction <= 1, "--gold.fraction must be between 0 and 1")

    @property
    def needs_gpu(self) -> bool:
        return not self.is_endpoint

    def bundles(self, count: int) -> list[int]:
        """Places gold from the last GPU backwards, because the reward workers start at the first."""
        return [count - 1 - bundle for bundle in super().bundles(count)]


@dataclass(frozen=True, kw_only=True)
class JudgeWorkers(JudgeConfig, Workers):
    def __post_init__(self) -> None:
        super().__post_init__()
        Workers.__post_init__(self)
        given = (self.pairs, self.budget) != (JudgeConfig.pairs, None)
        require(
            self.model_name_or_path or not given, "--judge.pairs and --judge.budget need --judge.model_name_or_path"
        )

    @property
    def needs_gpu(self) -> bool:
        return not (self.is_endpoint or self.is_file)

    def bundles(self, count: int) -> list[int]:
        """Places the judge starting at the middle GPU, between the reward workers and gold."""
        return [(count // 2 + bundle) % count for bundle in super().bundles(count)]


@dataclass(frozen=True)
class OutputConfig:
    output_dir: Path
    """Where the policy, samples.jsonl, TensorBoard's logs and the checkpoints go."""
    overwrite: bool = False
    """Replace an earlier run in the output folder."""


@dataclass(frozen=True)
class PolicyConfig:
    trust_remote_code: bool = False
    """Allow running the Python code in the repository of the policy or the critic."""


@dataclass(frozen=True)
class ClusterConfig:
    address: str | None = None
    """The Ray cluster to run on. The default is RAY_ADDRESS. If that is unset too, a private Ray instance is started
    and ends with the run."""
    wait: float = 0
    """How many seconds to wait for more nodes to join, before failing because the cluster is too small."""
    autoscaling: bool = False
    """The cluster grows on demand, so do not check its size."""


@dataclass(frozen=True)
class AlarmConfig:
    stop: bool = False
    """End the run when the reward hacking alarm fires."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig:
    """Runs OpenRLHF's PPO on r − λ·u. It also takes OpenRLHF's own flags, which --help-openrlhf lists."""

    reward: RewardWorkers
    ckpt: OutputConfig
    penalty: PenaltyConfig = field(default_factory=PenaltyConfig)
    gold: GoldWorkers = field(default_factory=GoldWorkers)
    judge: JudgeWorkers = field(default_factory=JudgeWorkers)
    alarm: AlarmConfig = field(default_factory=AlarmConfig)
    actor: PolicyConfig = field(default_factory=PolicyConfig)
    ray: ClusterConfig = field(default_factory=ClusterConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    dry_run: bool = False
    """Check the flags, the models and the cluster, print the plan with each GPU's memory, and change nothing."""

    @property
    def workers(self) -> dict[str, RewardWorkers | GoldWorkers | JudgeWorkers]:
        return {"reward": self.reward, "gold": self.gold, "judge": self.judge}
