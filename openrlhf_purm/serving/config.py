"""The settings of the HTTP door."""

from dataclasses import dataclass, field

from openrlhf_purm.errors import require
from openrlhf_purm.reward.config import GoldConfig, PenaltyConfig, ProxyConfig


@dataclass(frozen=True)
class PolicyConfig:
    model_name_or_path: str | None = None
    """The policy, whose tokenizer says how its queries are written. Common chat templates need no such help."""


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    """Serves r − λ·u to OpenRLHF's --reward.remote_url, at POST /get_reward."""

    reward: ProxyConfig
    gold: GoldConfig = field(default_factory=GoldConfig)
    penalty: PenaltyConfig = field(default_factory=PenaltyConfig)
    actor: PolicyConfig = field(default_factory=PolicyConfig)
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 5000
    """The port to listen on."""
    block_size: int = 1024
    """A penalty that follows the run advances after every so many samples. Set it to the samples in one step."""

    def __post_init__(self) -> None:
        require(self.block_size > 0, "--block_size must be positive")
        require(0 <= self.port < 2**16, "--port must be between 0 and 65535")
