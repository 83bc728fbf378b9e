"""What `purm ppo` adds to OpenRLHF's own flags."""

from dataclasses import dataclass, field
from pathlib import Path

from openrlhf_purm.errors import require
from openrlhf_purm.reward.config import GoldConfig, PenaltyConfig, ProxyConfig


@dataclass(frozen=True, kw_only=True)
class Workers:
    num_workers: int = 1
    """Copies of the model."""
    gpus_per_worker: float | None = None
    """The share of a GPU that each takes: by default 1, or 0.1 under --train.colocate_all."""

    def __post_init__(self) -> None:
        require(self.num_workers > 0, "num_workers must be positive")

    def bundles(self, count: int) -> list[int]:
        """Which of `count` shared GPUs each worker goes on."""
        return [index % count for index in range(self.num_workers)]

    def share(self, colocated: bool) -> float:
        default = 0.1 if colocated else 1.0
        return default if self.gpus_per_worker is None else self.gpus_per_worker


@dataclass(frozen=True, kw_only=True)
class RewardWorkers(Workers, ProxyConfig):
    rule_weight: float = 1.0
    """The weight of your own reward, from --train.agent_func_path or --reward.remote_url, which is added to ours."""


@dataclass(frozen=True, kw_only=True)
class GoldWorkers(Workers, GoldConfig):
    fraction: float = 1.0
    """The share of each step's prompts whose samples gold scores."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.fraction <= 1, "--gold.fraction must be above 0 and at most 1")

    def bundles(self, count: int) -> list[int]:
        """The proxy fills the GPUs from the first, and gold from the last."""
        return [count - 1 - bundle for bundle in super().bundles(count)] if self.model_name_or_path else []


@dataclass(frozen=True)
class OutputConfig:
    output_dir: Path
    """Where the policy, samples.jsonl, TensorBoard's logs and the checkpoints go."""
    overwrite: bool = False
    """Replace an earlier run there."""


@dataclass(frozen=True)
class PolicyConfig:
    trust_remote_code: bool = False
    """Run the Python code that the repository of the policy or the critic ships."""


@dataclass(frozen=True)
class ClusterConfig:
    address: str | None = None
    """A Ray cluster to run on: by default RAY_ADDRESS, and without that a private Ray that ends with the run."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig:
    """Runs OpenRLHF's PPO on r − λ·u. It also takes every flag of OpenRLHF's train_ppo_ray."""

    reward: RewardWorkers
    ckpt: OutputConfig
    penalty: PenaltyConfig = field(default_factory=PenaltyConfig)
    gold: GoldWorkers = field(default_factory=GoldWorkers)
    actor: PolicyConfig = field(default_factory=PolicyConfig)
    ray: ClusterConfig = field(default_factory=ClusterConfig)
