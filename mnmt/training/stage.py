"""The settings of one stage of training. Each method adds its own: see chosen.py.

Where a recipe leaves them out, fitting.py replaces some of these defaults.
"""

from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from mnmt.data.corpus import Pair
from mnmt.data.noise import NoiseSettings
from mnmt.model.folder import MAX_BEAM
from mnmt.support.devices import Precision
from mnmt.support.settings import Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1, strict=True)]
Updates = Annotated[int, Field(ge=0, lt=2**63)]
Part = Literal["embedding", "encoder", "decoder"]
SAMPLE_METRICS = ("bleu", "chrf", "wrong_language")
_METRICS = ("loss", "nll", "accuracy", *SAMPLE_METRICS, "update")
_HIGHER_IS_BETTER = ("accuracy", "bleu", "chrf", "update")


class ValidationSettings(Settings):
    """What a validation measures beside the loss, and which figure chooses the best model."""

    best_by: str | None = None
    """The figure of the log that chooses the best model. By default it follows from the stage"""
    sentences: NonNegativeInt | None = None
    """How many to translate in each direction, for all three scores. By default, only what `best_by` needs"""
    directions: list[Pair] = []
    """To translate in. Empty: all that the validation set has sentences for"""
    beam: int = Field(default=1, ge=1, le=MAX_BEAM)
    """For those translations"""
    at_start: bool = False
    """Also log the figures of the first weights, as update 0"""
    keep_start: bool | None = None
    """Likewise, and keep them until an update beats them. By default, for plain cross-entropy from trained weights"""

    @model_validator(mode="after")
    def _check(self) -> "ValidationSettings":
        if self.best_by is not None and self.metric not in _METRICS:
            raise ValueError(
                f"best_by = {self.best_by!r} must be one of {', '.join(_METRICS)}, alone or as in bleu/zero_shot"
            )
        return self

    @property
    def metric(self) -> str:
        """`best_by` without its direction or group."""
        return (self.best_by or "").partition("/")[0]

    def cost(self, score: float) -> float:
        """A value of `best_by`, turned so that lower is better."""
        return -score if self.metric in _HIGHER_IS_BETTER else score

    @property
    def decisive(self) -> dict[str, object]:
        """The keys that have a say in which model is best. The others only add figures to the log."""
        if self.metric in SAMPLE_METRICS:
            return self.model_dump(exclude={"at_start"})
        return {"best_by": self.best_by, "keep_start": self.keep_start}


def _check_frozen(parts: list[Part]) -> list[Part]:
    if set(parts) == set(get_args(Part)):
        raise ValueError("that would leave nothing to train")
    return sorted(set(parts))


class Stage(Settings):
    """One stretch of training, with an objective, an optimizer and a schedule of its own."""

    start_from: str | None = None
    """An earlier stage, whose best model this one starts from"""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """In place of the recipe's"""
    corpora: list[str] = []
    """The names of the corpora to train and validate on. Empty: all"""
    objective: str = "ce"
    """Or `"crossconst"`, or another [method](methods.md)"""
    terms: dict[str, NonNegativeFloat] = {}
    """The [terms](methods.md) to add to the objective, with their weights"""
    alpha: NonNegativeFloat | None = None
    """The weight of the objective's second part. For CrossConST it is the KL's, and 0.25 by default"""
    stop_gradient: bool = False
    """No gradient through the second pass, which then has no backward"""
    teacher: str | None = Field(default=None, min_length=1)
    """To distil from: an earlier stage's name, or else a model's folder"""
    label_smoothing: Fraction = 0.1
    """As for the [losses](losses.md)"""
    smoothing: Literal["torch", "fairseq"] = "fairseq"
    """Whose formula for label smoothing"""
    denoising: Share = 0.0
    """The share of examples that are monolingual text to denoise"""
    noise: NoiseSettings = NoiseSettings()

    updates: Updates = Field(default=100_000, gt=0)
    """The most updates"""
    epochs: float | None = Field(default=None, gt=0, le=10**6, strict=True)
    """The stage's length in passes over its text, in place of `updates`"""
    freeze: Annotated[list[Part], AfterValidator(_check_frozen)] = []
    """The parts not to train: one or two of `"embedding"`, `"encoder"` and `"decoder"`"""
    batch_tokens: int = Field(default=4096, gt=0, le=2**24)
    """Sentences × the longest side, in one micro-batch of one process, for one pass"""
    accumulate: int = Field(default=1, gt=0, le=2**16)
    """Micro-batches of each process in an update"""
    precision: Precision = "auto"
    """Of the matrix products"""
    recompute: bool = False
    """Keep only each layer's input for the backward, which computes the rest again. The gradient is the same"""
    plain: list[Literal["loss", "add_norm", "attention", "graphs"]] = []
    """The fast parts to replace by plain torch: any of `"loss"`, `"add_norm"`, `"attention"` and `"graphs"`"""

    optimizer: Literal["muon", "torch", "apex"] = "torch"
    """Muon for the layers' matrices and Adam for the rest, or else the fused Adam of torch or apex for all"""
    learning_rate: PositiveFloat = 7e-4
    """The peak"""
    warmup: Updates | None = None
    """The updates of the linear rise to that peak. By default a tenth of the stage's, and 4,000 at most"""
    schedule: Literal["polynomial", "inverse_sqrt", "constant"] = "polynomial"
    """How the rate goes on. A polynomial falls towards 0 at `updates`"""
    power: NonNegativeFloat = 1.0
    """The polynomial's"""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """Adam's. The first is Muon's momentum too"""
    epsilon: PositiveFloat = 1e-8
    """What the optimizer adds to a gradient's size, before it divides by that"""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled, as in AdamW"""
    clip: NonNegativeFloat = 1.0
    """The largest norm of the gradient. 0 is no limit"""

    validate_every: PositiveInt = 1000
    """In updates. The end is validated too"""
    validation: ValidationSettings = ValidationSettings()
    patience: NonNegativeInt = 0
    """Stop after this many validations without a new best. 0 never does"""
    save_every: PositiveInt = 1000
    """In updates. A new best is saved too, and so is the end"""
    log_every: PositiveInt = 100
    """In updates"""
    keep_snapshots: NonNegativeInt = 1
    """How many of the latest validated models to keep"""
    keep_best: NonNegativeInt = 0
    """How many of the best models to keep"""

    def scores_like(self, other: "Stage") -> bool:
        """Whether a score of the best model under the other stage's settings compares with one under these."""
        return self._yardstick() == other._yardstick()

    def _yardstick(self) -> dict[str, object]:
        keys = {"corpora", "label_smoothing", "smoothing"}
        if self.denoising == 1:  # the validation set is then monolingual text, with noise that is drawn by the batch
            keys |= {"noise", "batch_tokens"}
        return self.model_dump(include=keys) | self.validation.decisive

    @property
    def rise(self) -> int:
        """`warmup`, or its default."""
        return min(4000, self.updates // 10) if self.warmup is None else self.warmup
