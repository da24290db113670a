"""The settings of one stage of training. docs/recipes.md lists every key."""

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
from mnmt.devices import Precision
from mnmt.model.folder import MAX_BEAM
from mnmt.settings import Settings
from mnmt.training import objectives
from mnmt.training import terms as known_terms
from mnmt.training.freezing import Part
from mnmt.training.methods.settings import BackTranslationSettings, ProjectionSettings, SubstitutionSettings

Fraction = Annotated[float, Field(ge=0, lt=1)]
Updates = Annotated[int, Field(ge=0, lt=2**63)]
SAMPLE_METRICS = ("bleu", "chrf", "wrong_language")
_HIGHER_IS_BETTER = ("accuracy", "bleu", "chrf")


class ValidationSettings(Settings):
    """What a validation measures beside the loss, and which figure chooses the best model."""

    sentences: NonNegativeInt = 0  # to translate in each direction
    directions: list[Pair] = []  # to translate in. Empty: all that the validation set has sentences for
    beam: int = Field(default=1, ge=1, le=MAX_BEAM)
    at_start: bool = False  # log the first weights' figures too, as update 0
    keep_start: bool = False  # likewise, and they are the best until an update beats them. See `parse_recipe`
    best_by: str = "loss"  # a figure's name in the log, such as bleu, bleu/zero_shot or loss/en-de

    @model_validator(mode="after")
    def _check(self) -> "ValidationSettings":
        metrics = ("loss", "nll", "accuracy", *SAMPLE_METRICS)
        if self.metric not in metrics:
            raise ValueError(
                f"best_by = {self.best_by!r} must be one of {', '.join(metrics)}, alone or as in bleu/zero_shot"
            )
        if self.metric in SAMPLE_METRICS and not self.sentences:
            raise ValueError(f"best_by = {self.best_by!r} needs translations, so set sentences too, such as to 100")
        return self

    @property
    def metric(self) -> str:
        """`best_by` without its direction or group."""
        return self.best_by.partition("/")[0]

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
    seed: int | None = Field(default=None, ge=0, lt=2**63)  # None: the recipe's
    corpora: list[str] = []  # the names of those to train and validate on. Empty: all
    objective: Annotated[str, AfterValidator(objectives.check_name)] = objectives.DEFAULT
    alpha: NonNegativeFloat | None = None  # None: the loss's own default
    stop_gradient: bool = False
    teacher: str | None = Field(default=None, min_length=1)  # an earlier stage's name, or else a model's folder
    distill_temperature: float = Field(default=1.0, ge=0.01, le=100)
    distill_beta: float = Field(default=0.0, ge=0, le=1)
    label_smoothing: Fraction = 0.1
    smoothing: Literal["torch", "fairseq"] = "fairseq"
    denoising: float = Field(default=0.0, ge=0, le=1, strict=True)  # the share of examples that are monolingual
    noise: NoiseSettings = NoiseSettings()

    terms: dict[Annotated[str, AfterValidator(known_terms.check_name)], NonNegativeFloat] = {}  # with their weights
    contrastive_temperature: float = Field(default=0.1, ge=0.001)
    substitution: SubstitutionSettings | None = None
    back_translation: BackTranslationSettings | None = None
    projection: ProjectionSettings | None = None
    dispos: NonNegativeInt | None = None  # in place of the model's. None: that of the model that it starts from

    updates: Updates = Field(default=100_000, gt=0)
    epochs: float | None = Field(default=None, gt=0, le=10**6, strict=True)  # in place of `updates`, which it then sets
    freeze: Annotated[list[Part], AfterValidator(_check_frozen)] = []
    batch_tokens: int = Field(default=4096, gt=0, le=2**24)
    accumulate: int = Field(default=1, gt=0, le=2**16)
    precision: Precision = "auto"
    plain: list[Literal["loss", "add_norm", "attention", "graphs"]] = []  # the fast parts to do without

    optimizer: Literal["torch", "apex"] = "torch"
    learning_rate: PositiveFloat = 7e-4
    schedule: Literal["inverse_sqrt", "polynomial", "constant"] = "inverse_sqrt"
    power: NonNegativeFloat = 1.0
    warmup: Updates = 4000
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    clip: NonNegativeFloat = 0.0

    validate_every: PositiveInt = 1000
    validation: ValidationSettings = ValidationSettings()
    patience: NonNegativeInt = 0
    save_every: PositiveInt = 1000
    log_every: PositiveInt = 100
    keep_snapshots: NonNegativeInt = 1
    keep_best: NonNegativeInt = 0

    @property
    def task(self) -> str:
        """What the stage trains, in words."""
        parts = [self.objective] if self.denoising < 1 else []
        if self.denoising > 0:
            parts.append("denoising")
        parts += [name for name, weight in self.terms.items() if weight]
        parts += [key for key in ("back_translation", "substitution", "projection") if getattr(self, key)]
        first, *others = parts
        return f"{first} with {' and '.join(others)}" if others else first

    @property
    def needs_teacher(self) -> bool:
        """Whether its objective reads `teacher`. A stage may have the key from [training], and no use for it."""
        return "teacher" in objectives.named(self.objective).keys

    def scores_like(self, other: "Stage") -> bool:
        """Whether a score of the best model under the other stage's settings compares with one under these."""
        return self._yardstick() == other._yardstick()

    def _yardstick(self) -> dict[str, object]:
        keys = {"corpora", "label_smoothing", "smoothing"}
        if self.denoising == 1:  # the validation set is then monolingual text, with noise that is drawn by the batch
            keys |= {"noise", "batch_tokens"}
        return self.model_dump(include=keys) | self.validation.decisive
