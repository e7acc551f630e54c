"""The settings of a training run. The defaults are those of the YOLOv11-LLR paper."""

from dataclasses import dataclass, field, fields
from typing import Any

from steelblocks.harness.scaling import MAX_SCALE, MIN_SCALE

NMS_IOU = 0.7
MAX_IMAGE_SIZE = 8192


def check_number(name: str, value: Any, kind: Any, least: float, most: float) -> None:
    """An int serves as a float, and a bool as neither."""
    if isinstance(value, bool) or not isinstance(value, kind | int) or not least <= value <= most:
        wanted = "an integer" if kind is int else "a number"
        raise ValueError(f"{name} must be {wanted} from {least} to {most}, got {value!r:.80}")


def check_image_size(size: Any) -> None:
    check_number("image_size", size, int, 32, MAX_IMAGE_SIZE)
    if size % 32:
        raise ValueError(f"image_size must be a multiple of 32, got {size}")


def _setting(default: Any, help: str, least: float = 0, most: float = 10**9, choices: Any = None) -> Any:
    return field(default=default, metadata={"help": help, "range": (least, most), "choices": choices})


@dataclass(frozen=True)
class Recipe:
    epochs: int = _setting(300, "passes over the training images", 1)
    image_size: int = _setting(
        640, "side of the square that images are fitted into, or of a window; a multiple of 32", 64, MAX_IMAGE_SIZE
    )
    image_scale: float = _setting(
        0.0, "resize frames by this and train on windows of them; 0 fits each whole", 0, MAX_SCALE
    )
    batch_size: int = _setting(32, "images in a batch, over all processes", 1)
    seed: int = _setting(0, "of the first weights, the order of the images and the augmentation", 0, 2**32 - 1)
    optimizer: str = _setting("adamw", "sgd has Nesterov momentum", choices=("adamw", "sgd", "muon"))
    learning_rate: float = _setting(0.001, "before the schedule; 0.01 suits sgd")
    weight_decay: float = _setting(0.0, "on weights, never on biases or normalisation scales")
    schedule: str = _setting("cosine", "how the rate falls to a hundredth", choices=("cosine", "linear"))
    warmup_epochs: int = _setting(3, "epochs in which the rate rises from 0")
    step_images: int = _setting(64, "gradients are summed over about this many images for each step", 1)
    averaging: float = _setting(0.0, "average the weights over this share of the steps, and remeasure BatchNorm", 0, 1)
    precision: str = _setting(
        "fp32", "of a CPU's forward and backward passes; a GPU's are in fp16", choices=("fp32", "bf16")
    )
    patience: int = _setting(100, "stop after this many epochs without a better mAP50-95; 0 never stops")
    validate_every: int = _setting(1, "epochs from one validation and checkpoint to the next", 1)
    mosaic: float = _setting(0.5, "probability of joining four images", 0, 1)
    mosaic_off_epochs: int = _setting(10, "last epochs that have no mosaic or mixup")
    mixup: float = _setting(0.0, "probability of laying a second picture over the first", 0, 1)
    scale: float = _setting(0.5, "images are scaled by 1 ± this", 0, 0.9)
    translate: float = _setting(0.1, "images are moved by ± this share of the side", 0, 0.5)
    hue: float = _setting(0.015, "hue is turned by ± this share of a turn", 0, 0.5)
    saturation: float = _setting(0.7, "saturation is multiplied by 1 ± this", 0, 1)
    brightness: float = _setting(0.4, "brightness is multiplied by 1 ± this", 0, 1)
    flip: float = _setting(0.5, "probability of a horizontal flip", 0, 1)
    flip_vertical: float = _setting(0.0, "probability of a vertical flip", 0, 1)
    transpose: float = _setting(0.0, "probability of swapping rows and columns", 0, 1)
    degrade: float = _setting(0.0, "probability of a camera's faults: focus, uneven light, gamma, columns, noise", 0, 1)
    backgrounds: float = _setting(0.0, "probability that drawn clean steel takes an image's place", 0, 0.5)

    nms_iou: float = _setting(NMS_IOU, "the overlap at which a box suppresses a weaker one of its class", 0, 1)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, choices = getattr(self, setting.name), setting.metadata["choices"]
            if not choices:
                check_number(setting.name, value, type(setting.default), *setting.metadata["range"])
            elif value not in choices:
                raise ValueError(f"{setting.name} must be one of {', '.join(choices)}, got {value!r}")
        check_image_size(self.image_size)
        check_number("image_scale, unless it is 0,", self.image_scale or 1, float, MIN_SCALE, MAX_SCALE)
