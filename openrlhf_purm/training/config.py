"""The settings of reward-model training. Where OpenRLHF's `train_rm` has the same setting, it has the same flag."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from openrlhf_purm.data.config import DataConfig
from openrlhf_purm.errors import require
from openrlhf_purm.memory.config import PlanConfig
from openrlhf_purm.model.config import Dtype, TwoOutputs


@dataclass(frozen=True)
class BackboneConfig:
    model_name_or_path: str
    """A transformers decoder or encoder, or a reward model to continue training."""
    gradient_checkpointing_enable: bool = False
    """Recompute activations to save memory. It is turned on if the training would not fit without it."""
    gradient_checkpointing_reentrant: bool = False
    """Use torch's reentrant kind of checkpointing."""
    loss_type: Literal["sigmoid", "logexp"] = "sigmoid"
    """Accepted for OpenRLHF's scripts. Its two losses are the same function."""
    two_outputs: TwoOutputs | None = None
    """If the model is a classifier with two outputs, how they give a reward. See `purm calibrate --help`."""
    margin_loss_enable: bool = False
    """OpenRLHF's name for --rm.method margin."""


@dataclass(frozen=True)
class MethodConfig:
    method: str | None = None
    """The training method: purm, bnrm, bt, margin, label-smoothing, ensemble, heads, brme, rrm, inform, grm, grm-bnrm,
    or one from a plugin. The default is purm, or the model's own method if it is already a reward model."""
    options: dict[str, str] = field(default_factory=dict)
    """The method's own settings, as in: --rm.options factors 256 eta 1e-4"""
    freeze_backbone: bool = False
    """Train the head alone, on features computed once."""
    feature_cache: Path | None = None
    """A folder that keeps a frozen backbone's features for later runs."""
    pooling: Literal["last", "mean"] | None = None
    """Which hidden state the head reads: by default a decoder's last, and an encoder's mean."""
    calibration_pairs: int = 20_000
    """The most training pairs that calibration reads after fine-tuning."""


@dataclass(frozen=True)
class LoopConfig:
    max_epochs: int | None = None
    """The number of epochs. The default is 1, but with a frozen backbone cross-validation chooses it."""
    batch_size: int = 128
    """The number of pairs in one optimizer step, summed over all ranks."""
    micro_batch_size: int | None = None
    """The most pairs in one forward pass. By default only --train.batch_tokens limits it."""
    batch_tokens: int | None = None
    """The most tokens in one forward pass: by default 1,024 on a CPU, and on a GPU the most that fit, up to 16,384."""
    seed: int = 42
    """Seeds the head, the data order and label flipping."""
    full_determinism_enable: bool = False
    """Use deterministic GPU kernels."""

    def __post_init__(self) -> None:
        for name in ("max_epochs", "batch_size", "micro_batch_size", "batch_tokens"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"--train.{name} must be positive")


@dataclass(frozen=True)
class AdamConfig:
    lr: float | None = None
    """The learning rate: by default 9e-6, or with a frozen backbone the method's own."""
    betas: tuple[float, float] = (0.9, 0.95)
    """Adam's β₁ and β₂."""
    eps: float = 1e-8
    """Adam's ε."""
    weight_decay: float = 0.0
    """Decoupled weight decay."""

    def __post_init__(self) -> None:
        require(self.lr is None or self.lr > 0, "--adam.lr must be positive")


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 0
    """Train adapters of this rank instead of the whole backbone. They are merged when the model is saved."""
    alpha: int = 16
    """The adapters are scaled by alpha / rank."""
    dropout: float = 0.0
    """Dropout before each adapter."""
    target_modules: tuple[str, ...] = ("all-linear",)
    """The layers to adapt."""


@dataclass(frozen=True)
class EngineConfig:
    param_dtype: Dtype = "auto"
    """The data type that the backbone computes in. `auto` is bf16 on a GPU and fp32 on a CPU."""
    zero_stage: Literal[0, 1, 2, 3] | None = None
    """DeepSpeed's ZeRO stage: by default 2, or 3 if that does not fit."""
    adam_offload: bool = False
    """Keep the optimizer's state in CPU memory."""
    overlap_comm: bool = False
    """Overlap the reduction of gradients with the backward pass."""
    grad_accum_dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """The type in which DeepSpeed accumulates gradients."""
    zpg: int = 1
    """ZeRO++'s secondary partition size."""
    packing_samples: bool = False
    """Accepted for OpenRLHF's scripts. Samples are always packed where that is exact."""
    attn_implementation: str | None = None
    """The attention implementation of transformers to use, if the backbone cannot take packed samples."""
    value_head_prefix: Literal["score"] = "score"
    """Accepted for OpenRLHF's scripts. It is the head's name after `purm export`."""
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass(frozen=True)
class CheckpointConfig:
    output_dir: Path
    """Where the finished model goes."""
    overwrite: bool = False
    """Replace an earlier model or run."""
    save_steps: int = -1
    """Save a checkpoint to resume from at this interval of steps. -1 saves none."""
    path: Path | None = None
    """The folder for those checkpoints: by default `checkpoints` in the output folder."""
    max_num: int = 3
    """The number of checkpoints to keep."""
    load_enable: bool = False
    """Resume from the latest checkpoint, if there is one."""

    @property
    def states(self) -> Path:
        return self.path or self.output_dir / "checkpoints"


@dataclass(frozen=True)
class EvalConfig:
    dataset: str | None = None
    """Held-out pairs, evaluated after training."""
    split: str = "train"
    """The split of --eval.dataset, if it is a hub data set."""
    steps: int = -1
    """During fine-tuning, also log the loss on --eval.dataset at this interval of steps."""
    hold_out: float = 0.1
    """Without --eval.dataset, fine-tuning sets this share of the prompts aside, up to 1,000 pairs, to measure the model
    on. A frozen backbone's head is cross-validated instead, and loses no pairs. 0 does neither."""

    def __post_init__(self) -> None:
        require(0 <= self.hold_out <= 0.5, "--eval.hold_out must be between 0 and 0.5")

    @property
    def share(self) -> float:
        return 0 if self.dataset else self.hold_out


@dataclass(frozen=True)
class WandbConfig:
    key: str | None = field(default=None, repr=False)
    """Log to Weights & Biases with this key, or with `True` as whoever is logged in."""
    org: str | None = None
    """The W&B entity (a user or a team)."""
    group: str | None = None
    """The W&B group of the run."""
    project: str = "openrlhf_train_rm"
    """The W&B project."""
    run_name: str | None = None
    """The name of the run in W&B."""


@dataclass(frozen=True)
class LoggerConfig:
    logging_steps: int = 10
    """During fine-tuning, log the loss at this interval of steps."""
    tensorboard_dir: Path | None = None
    """Log to TensorBoard in this folder."""
    wandb: WandbConfig = field(default_factory=WandbConfig)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Trains a reward model on preference pairs, calibrates it and saves it."""

    model: BackboneConfig
    data: DataConfig
    ckpt: CheckpointConfig
    rm: MethodConfig = field(default_factory=MethodConfig)
    train: LoopConfig = field(default_factory=LoopConfig)
    adam: AdamConfig = field(default_factory=AdamConfig)
    ds: EngineConfig = field(default_factory=EngineConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    dry_run: bool = False
    """Check the flags and the data, print the sizes and each GPU's memory, and change nothing."""
    optim: Literal["adam"] = "adam"
    """The optimizer."""
    lr_scheduler: str = "cosine_with_min_lr"
    """A transformers schedule, for fine-tuning."""
    lr_warmup_ratio: float = 0.03
    """The share of steps spent warming up."""
    min_lr_ratio: float = 0.1
    """The final learning rate of the cosine schedule, as a share of the peak rate."""
    max_norm: float = 1.0
    """Clip the gradient to this norm."""
    local_rank: int = -1
    """Set by the deepspeed launcher."""
