"""The keys of a recipe, with their types and defaults. docs/recipes.md explains each key.

A stored run lacks the keys that are added later, and is read as having their defaults. So the
default of a new key must keep the released behaviour.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from .._data import Sample, View, views_of
from .._embedding import WHITENING, Freedom
from .._recognition import MOST_CROSS_VALIDATED, Fitting

FORMAT_VERSION = 1

Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=32, le=4096)]
ColumnName = Annotated[str, Field(coerce_numbers_to_str=True)]


class Section(BaseModel):
    """A table of a recipe. It is immutable, and it refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_misplaced_bool(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would otherwise read true and false as the numbers 1 and 0."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("this key does not take true or false")
        return value


class Data(Section):
    root: str | None = None
    protocol: Literal["seen", "unseen"] = "seen"
    image_size: Side | tuple[Side, Side] | Literal["auto"] | None = None
    crop_pct: float | None = Field(default=None, gt=0, le=1)
    crop_mode: Literal["center", "squash", "border"] = "center"
    augment: Literal["crop", "flip", "none"] = "flip"
    views: Count | Literal["auto"] = 0
    val_fraction: Share = 0.1
    workers: int | None = Field(default=None, ge=0, le=256)
    columns: dict[Literal["path", "label", "split", "id", "scene"], ColumnName] = {}
    depth: Annotated[int, Field(ge=1)] | Literal["all"] | None = None
    drop_copies: bool | Literal["auto"] = False
    auto_augment: str | None = None
    color_jitter: Annotated[float, Field(ge=0, le=1)] = 0.0
    erasing: Annotated[float, Field(ge=0, le=1)] = 0.0

    @field_validator("root")
    @classmethod
    def _no_escapes(cls, root: str | None) -> str | None:
        if root and any(character < " " for character in root):
            raise ValueError(
                "TOML has read a backslash as an escape; put a Windows path in 'single' quotes",
            )
        return root

    @field_validator("image_size", mode="before")
    @classmethod
    def _height_by_width(cls, size: object) -> object:
        """Accept `256x128`, as typed on a command line."""
        return size.split("x") if isinstance(size, str) and "x" in size else size

    @property
    def flips(self) -> list[bool]:
        """For each view of a training image, whether it is mirrored."""
        return [False] if self.augment == "none" else [False, True]


class Model(Section):
    backbone: str = "vgg16"
    pretrained: bool = True
    head: Literal["joined", "tuned", "paper"] = "tuned"
    pool: str = "kspd"
    pool_options: dict[str, Any] = {}
    stages: int | None = None
    layers: list[int] | int | Literal["auto"] | None = None
    focus: bool | Literal["learned", "auto"] = True
    norm: str | None = None
    embed_dim: Count = 512
    sketch_dim: Count | None = None
    horde: dict[str, Any] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that create the model, with the usual value in place of each "auto"."""
        return self.model_dump() | {key: None for key in ("layers", "focus") if getattr(self, key) == "auto"}

    @property
    def freedom(self) -> Freedom:
        """Random weights say nothing about the layers, and the heads "tuned" and "paper" are fixed designs."""
        chooses = self.pretrained and self.head == "joined"
        return Freedom(chooses and self.layers == "auto", chooses and self.focus == "auto", self.stages)


class MetricLoss(Section):
    weight: Amount = 1.0
    options: dict[str, Any] = {}
    miner: str | None = None
    miner_options: dict[str, Any] = {}
    distance: str | None = None
    memory: Count = 0


class Loss(Section):
    softmax: Amount = 1.0
    label_smoothing: Share = 0.0
    metric: dict[str, MetricLoss] = {}


class Train(Section):
    method: Literal["gradient", "svm"] = "gradient"
    start_from: str | None = None
    head_epochs: Count | Literal["auto"] = 3
    epochs: Count = 10
    batch_size: int = Field(default=32, ge=2)
    micro_batch_size: int | None = Field(default=None, ge=1)
    per_class: int = Field(default=4, ge=1)
    optimizer: str = "adamw"
    lr: Amount | Literal["auto"] = 1e-4
    layer_decay: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = 1.0
    neck_lr: Amount = 1e-4
    head_lr: Amount = 1e-3
    weight_decay: Amount = 0.01
    whitening: Amount = WHITENING
    refit: bool = True
    trained_stages: Count | Literal["all"] = "all"
    cache: bool = True
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    grad_checkpointing: bool = False
    compile: bool = False
    seed: int = Field(default=0, ge=0, lt=2**32)
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = []

    @field_validator("trackers", mode="before")
    @classmethod
    def _one_or_several(cls, trackers: object) -> object:
        """Accept `wandb`, `wandb,mlflow` and `[wandb,mlflow]`, as typed on a command line."""
        if isinstance(trackers, str):
            return trackers.strip("[]").replace(",", " ").split()
        return trackers

    @property
    def stage_count(self) -> int | None:
        """`trained_stages`, with None for all."""
        return None if self.trained_stages == "all" else self.trained_stages


class Recipe(Section):
    format_version: int = FORMAT_VERSION
    description: str = ""
    data: Data = Data()
    model: Model = Model()
    loss: Loss = Loss()
    train: Train = Train()

    @property
    def head_epochs(self) -> int:
        """With "auto", the head is trained only to prepare fine-tuning, or if the first fit leaves it random."""
        if self.train.head_epochs != "auto":
            return self.train.head_epochs
        is_fitted = (self.model.embed_dim or self.model.head != "paper") and self.model.horde is None
        return 0 if is_fitted and not self.train.epochs else 3

    @property
    def has_epochs(self) -> bool:
        """Whether any phase takes gradient steps."""
        return bool(self.train.epochs or self.head_epochs)

    @property
    def fitting(self) -> Fitting:
        return Fitting(self.data.flips, self.data.views, self.train.whitening, self.data.protocol == "unseen")

    def views_of(self, samples: Sequence[Sample]) -> list[View]:
        return views_of(samples, self.data.flips, self.data.views)[0]

    def cross_validates(self, images: int) -> bool:
        """Whether a run on this many images is measured by cross-validation, and so learns from them all."""
        has_steps = self.has_epochs or self.train.method == "svm"
        is_linear = self.model.embed_dim > 0 and self.model.horde is None
        return is_linear and not has_steps and images <= MOST_CROSS_VALIDATED

    @property
    def metric_losses(self) -> dict[str, MetricLoss]:
        """The metric losses in use. A weight of 0 turns off a loss inherited through `extends`."""
        return {name: loss for name, loss in self.loss.metric.items() if loss.weight}
