"""Where and how a model runs."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["auto", "fp32", "bf16", "fp16"]
TwoOutputs = Literal["purm", "first", "log-odds"]
SHARDED = "sharded"


@dataclass(frozen=True)
class RuntimeConfig:
    device: str = "auto"
    """A torch device; auto, which is CUDA where there is one; or sharded, to spread the layers over every GPU."""
    dtype: Dtype = "auto"
    """The backbone's type. auto is bf16 on a GPU and fp32 on a CPU. The head is always fp32."""
    batch_tokens: int | None = None
    """Tokens in one forward pass: by default 1,024 on a CPU and 16,384 on a GPU."""
    compile: bool = False
    """Compile the layers with torch.compile. The first batches then take much longer."""
    two_outputs: TwoOutputs | None = None
    """How to read a classifier with two outputs: as the PURM authors' mean and spread, by its first output, or by
    the second minus the first."""
    trust_remote_code: bool = False
    """Run the Python code that a model's repository ships."""
