"""The settings of the HTTP reward server."""

from dataclasses import dataclass, field
from pathlib import Path

from openrlhf_purm.errors import require
from openrlhf_purm.reward.config import GoldConfig, PenaltyConfig, ProxyConfig


@dataclass(frozen=True)
class PolicyConfig:
    model_name_or_path: str | None = None
    """The policy. Its tokenizer is used to parse queries back into messages. This is not needed for common chat
    templates."""


@dataclass(frozen=True)
class PromptConfig:
    input_template: str | None = None
    """The run's --data.input_template in OpenRLHF, if it has one. It is stripped from prompts before they are
    scored."""


@dataclass(frozen=True)
class Limits:
    body_mib: int = 64
    """The largest request body, in MiB. A larger one gets HTTP 413."""
    samples: int = 8192
    """The most samples in one request. A request with more gets HTTP 413."""
    queued_mib: int = 1024
    """The most MiB in all unanswered requests together. A request that would exceed it gets HTTP 429."""
    queued_samples: int = 65_536
    """The most samples in all unanswered requests together. A request that would exceed it gets HTTP 429."""
    batch_seconds: float = 900
    """The server exits if one forward pass of the reward model takes longer than this many seconds."""
    upload_seconds: float = 10
    """The seconds allowed for each MiB of a request to arrive. A slower client gets HTTP 408."""

    def __post_init__(self) -> None:
        require(
            min(self.batch_seconds, self.upload_seconds) > 0,
            "--limit.batch_seconds and upload_seconds must be positive",
        )
        require(0 < self.body_mib <= self.queued_mib, "--limit.body_mib must be from 1 to --limit.queued_mib")
        require(0 < self.samples <= self.queued_samples, "--limit.samples must be from 1 to --limit.queued_samples")


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    """Serves r − λ·u over HTTP: POST /get_reward for OpenRLHF's --reward.remote_url, and /classify in vLLM's format."""

    reward: ProxyConfig
    gold: GoldConfig = field(default_factory=GoldConfig)
    penalty: PenaltyConfig = field(default_factory=PenaltyConfig)
    actor: PolicyConfig = field(default_factory=PolicyConfig)
    data: PromptConfig = field(default_factory=PromptConfig)
    limit: Limits = field(default_factory=Limits)
    rule: str | None = None
    """A Python file that defines OpenRLHF's `reward_func(queries, prompts, labels)`. Its reward is added to r − λ·u."""
    host: str = "127.0.0.1"
    """The address to listen on. Any address other than loopback requires a token in PURM_TOKEN."""
    port: int = 5000
    """The port to listen on."""
    block_size: int = 1024
    """How many samples count as one training step for a stateful penalty, such as drift, when requests have no `step`
    field."""
    state_file: Path | None = None
    """The file that keeps a stateful penalty's state across restarts. By default it is in your user state directory."""
    fresh_state: bool = False
    """Start a new run, instead of continuing from the saved state."""

    def __post_init__(self) -> None:
        require(self.block_size > 0, "--block_size must be positive")
        require(0 <= self.port < 2**16, "--port must be between 0 and 65535")
