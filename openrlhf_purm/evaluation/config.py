"""How responses are sampled from a policy outside a run."""

from dataclasses import dataclass

from openrlhf_purm.errors import require
from openrlhf_purm.model.config import Dtype


@dataclass(frozen=True)
class SamplingConfig:
    max_new_tokens: int = 512
    """The most tokens in a response. One that is cut off at this limit is marked as unfinished."""
    temperature: float = 1.0
    """The sampling temperature. 0 means greedy decoding."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens that hold this much probability."""
    batch_size: int = 32
    """How many responses to generate at the same time."""
    seed: int = 0
    """The random seed. The same seed and batch size give the same responses."""
    input_key: str = "input"
    """The prompt's column. By default it is found by name."""
    plain: bool = False
    """Give the policy the prompt as it is, even if it has a chat template."""
    split: str = "train"
    """The split of a hub data set."""
    device: str = "auto"
    """A torch device, or auto, which uses CUDA if it is available."""
    dtype: Dtype = "auto"
    """The data type of the weights. auto is bf16 on a GPU and fp32 on a CPU."""

    def __post_init__(self) -> None:
        require(self.max_new_tokens > 0 and self.batch_size > 0, "max_new_tokens and batch_size must be positive")
        require(self.temperature >= 0 and 0 < self.top_p <= 1, "temperature must be 0 or more, and top_p in (0, 1]")
