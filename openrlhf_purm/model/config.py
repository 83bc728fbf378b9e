"""Where and how a model runs."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["auto", "fp32", "bf16", "fp16"]
TwoOutputs = Literal["purm", "first", "log-odds"]
SHARDED, STREAMED = "sharded", "streamed"


@dataclass(frozen=True)
class RuntimeConfig:
    device: str = "auto"
    """A torch device, `auto` for a GPU if there is one, or `sharded` to spread the layers over all the GPUs.
    With `streamed` the layers stay in CPU memory and each is copied to the GPU while it runs, which is much slower."""
    dtype: Dtype = "auto"
    """The backbone's data type. `auto` is bf16 on a GPU and fp32 on a CPU. The head is always fp32."""
    batch_tokens: int | None = None
    """The number of tokens in one forward pass: by default 1,024 on a CPU and 16,384 on a GPU."""
    compile: bool = False
    """Compile the layers with torch.compile. The first batches then take much longer."""
    two_outputs: TwoOutputs | None = None
    """How a classifier with two outputs gives a reward. `purm` reads them as the PURM authors' mean and spread,
    `first` takes the first output, and `log-odds` takes the second minus the first."""
    trust_remote_code: bool = False
    """Run the Python code that a model's repository ships."""
