"""Everything that is decided about a run before it starts. Only `ppo/openrlhf` sees OpenRLHF's own arguments."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from openrlhf_purm.ppo.checkpoints import Checkpoints
from openrlhf_purm.ppo.plan.config import PPOConfig


class Ranks(NamedTuple):
    nodes: int
    gpus_per_node: int

    @property
    def total(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """OpenRLHF's settings that decide how much memory a run takes."""

    zero_stage: int
    adam_offload: bool
    reference_offload: bool
    optimizers_sleep: bool
    recompute: bool
    lora_rank: int
    tensor_split: int

    engines_sleep: bool
    engine_share: float
    engine_split: int

    max_len: int
    scoring_tokens: int
    """The most tokens in one scoring pass on one GPU."""
    update_tokens: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: PPOConfig
    """Our own flags, with the penalty resolved and every path absolute."""
    policy: str
    critic: str | None
    kl: float

    policy_ranks: Ranks
    reference_ranks: Ranks | None
    """None where there is no KL term, and so no reference model."""
    critic_ranks: Ranks | None
    engine_gpus: int
    colocate_all: bool
    colocate_reference: bool
    asynchronous: bool
    sizes: Sizes

    samples_per_prompt: int
    batch_unit: int
    """A step's sample count must be a multiple of this. Otherwise some ranks get fewer batches, and the others hang."""

    own_executor: str | None
    own_reward_urls: tuple[str, ...]
    data_files: tuple[str, ...]

    checkpoints: Checkpoints
    wants_resume: bool
    resumes_from: int | None

    @property
    def folder(self) -> Path:
        return self.config.ckpt.output_dir

    @property
    def inputs(self) -> list[str]:
        """Every file or folder that the run reads."""
        config = self.config
        names = [self.policy, self.critic, *config.reward.models.values(), config.gold.model_name_or_path]
        names += [*self.data_files, config.penalty.reference, self.own_executor, *self.own_reward_urls]
        names += [config.judge.model_name_or_path, config.judge.prompt, config.gold.prompt]
        return [name for name in names if name]
