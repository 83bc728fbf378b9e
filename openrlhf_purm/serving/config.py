"""The settings of the HTTP door."""

from dataclasses import dataclass, field
from pathlib import Path

from openrlhf_purm.errors import require
from openrlhf_purm.reward.config import GoldConfig, PenaltyConfig, ProxyConfig


@dataclass(frozen=True)
class PolicyConfig:
    model_name_or_path: str | None = None
    """The policy, whose tokenizer says how its queries are written. Common chat templates need no such help."""


@dataclass(frozen=True)
class PromptConfig:
    input_template: str | None = None
    """OpenRLHF's --data.input_template, if the run has one, so that the reward model reads the prompt without it."""


@dataclass(frozen=True)
class Limits:
    body_mib: int = 64
    """A larger request gets 413."""
    samples: int = 8192
    """A request with more samples gets 413."""
    queued_mib: int = 1024
    """While the unanswered requests hold this much, another gets 429."""
    queued_samples: int = 65_536
    """While this many samples are unanswered, another request gets 429."""
    batch_seconds: float = 900
    """The server exits if the reward model is still on one forward pass after this long."""
    upload_seconds: float = 10
    """A client that takes longer to send a MiB of its request gets 408."""

    def __post_init__(self) -> None:
        require(
            min(self.batch_seconds, self.upload_seconds) > 0,
            "--limit.batch_seconds and upload_seconds must be positive",
        )
        require(0 < self.body_mib <= self.queued_mib, "--limit.body_mib must be from 1 to --limit.queued_mib")
        require(0 < self.samples <= self.queued_samples, "--limit.samples must be from 1 to --limit.queued_samples")


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    """Serves r − λ·u to OpenRLHF's --reward.remote_url, at POST /get_reward, and as vLLM does at /classify."""

    reward: ProxyConfig
    gold: GoldConfig = field(default_factory=GoldConfig)
    penalty: PenaltyConfig = field(default_factory=PenaltyConfig)
    actor: PolicyConfig = field(default_factory=PolicyConfig)
    data: PromptConfig = field(default_factory=PromptConfig)
    limit: Limits = field(default_factory=Limits)
    rule: str | None = None
    """A Python file with OpenRLHF's `reward_func(queries, prompts, labels)`, whose reward is added to ours."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token in PURM_TOKEN."""
    port: int = 5000
    """The port to listen on."""
    block_size: int = 1024
    """The samples in one step, for a penalty that follows the run, where requests do not name their `step`."""
    state_file: Path | None = None
    """Where such a penalty's state outlives a restart: by default in your folder for application state."""
    fresh_state: bool = False
    """Begin a new run, instead of going on from that state."""

    def __post_init__(self) -> None:
        require(self.block_size > 0, "--block_size must be positive")
        require(0 <= self.port < 2**16, "--port must be between 0 and 65535")
