"""Detectors by name."""

from dataclasses import fields
from numbers import Integral
from typing import Any

from steelblocks.models.detector import Detector
from steelblocks.models.switches import Switches
from steelblocks.models.table import SCALES, build_layers

# Each family's name, with a place for the scale, and the switches that it has on.
_FAMILIES = {
    "yolo11{}": (),
    "yolo11{}-llr": ("dlka", "lwga", "repconv"),
    "efas-yolo-{}": ("stem", "adaptation", "sdep"),
}
_MODELS = {pattern.format(letter): (scale, on) for pattern, on in _FAMILIES.items() for letter, scale in SCALES.items()}
MAX_CLASSES = 100_000
MAX_CHANNELS = 4096


def list_models() -> list[str]:
    """The names that `create_model` takes."""
    return list(_MODELS)


def _count(name: str, value: Any, limit: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be an integer from 1 to {limit}, got {value!r}")
    return int(value)


def _checked(
    name: str, num_classes: int, in_channels: int, switches: dict[str, Any]
) -> tuple[dict[str, Any], Switches]:
    if name not in list_models():
        raise ValueError(f"unknown model {name!r}; expected one of {', '.join(_MODELS)}")
    num_classes = _count("num_classes", num_classes, MAX_CLASSES)
    in_channels = _count("in_channels", in_channels, MAX_CHANNELS)
    known = [setting.name for setting in fields(Switches)]
    if unknown := [switch for switch in switches if switch not in known]:
        raise ValueError(f"unknown switch {unknown[0]!r}; expected one of {', '.join(known)}")
    family: dict[str, Any] = dict.fromkeys(_MODELS[name][1], True)
    chosen = Switches(**(family | switches))
    return {"name": name, "num_classes": num_classes, "in_channels": in_channels, **chosen.as_json()}, chosen


def model_config(name: str, num_classes: int = 80, in_channels: int = 3, **switches: Any) -> dict[str, Any]:
    """The `config` of the model that `create_model` would build, or its error."""
    return _checked(name, num_classes, in_channels, switches)[0]


def create_model(name: str, num_classes: int = 80, in_channels: int = 3, **switches: Any) -> Detector:
    """A detector with fresh weights, in training mode.

    Args:
        name: "yolo11n", "yolo11n-llr" or "efas-yolo-n", or the same with the scale s, m, l or x for n.
        switches: Fields of `Switches`, which override the family's own.
    """
    config, chosen = _checked(name, num_classes, in_channels, switches)
    return Detector(build_layers(_MODELS[name][0], chosen, config["in_channels"], config["num_classes"]), config)
