"""The ablation switches of both papers, and their options."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

# The layers that LWGA may follow, and the mode that their stride calls for.
LWGA_MODES = {13: "pooled", 16: "conv", 19: "pooled", 22: "full"}


def _setting(default: Any, help: str, choices: Any = (False, True)) -> Any:
    """`choices` holds the allowed values; for a tuple, those of each item."""
    return field(default=default, metadata={"help": help, "choices": choices})


def _listed(choices: Any) -> str:
    if isinstance(choices, range):
        return f"{choices[0]}, {choices[1]}, ..., {choices[-1]}"
    return ", ".join(map(repr, choices))


@dataclass(frozen=True)
class Switches:
    """What sets a detector apart from YOLO11: six switches, each followed by the options that are named after it."""

    dlka: bool = _setting(False, "DLKA replaces the attention of layer 10")
    dlka_kernel_sizes: tuple[int, ...] = _setting((5, 7), "of the two deformable stages", range(1, 32, 2))
    dlka_dilation: int = _setting(2, "of the second stage", range(1, 33))
    dlka_gate: str = _setting("sigmoid", "the LLR paper's gate, or the original one", ("sigmoid", "product"))
    dlka_zero_offsets: bool = _setting(True, "the offset convolutions start at zero")
    dlka_outer_skip: bool = _setting(False, "a second skip goes around the block")

    lwga: bool = _setting(False, "LWGA follows layers of the neck")
    lwga_layers: tuple[int, ...] = _setting((16, 19, 22), "the layers that it follows", tuple(LWGA_MODES))

    repconv: bool = _setting(False, "RepConv replaces the 3×3 convolutions of every bottleneck")

    stem: bool = _setting(False, "the Sobel stem replaces layer 0")
    stem_edges: str = _setting("sobel", "the edge filter", ("sobel", "laplacian", "learnable", "canny"))
    stem_fusion: str = _setting(
        "concat", "how the branches join, or the one that is kept", ("concat", "add", "texture", "edges")
    )
    stem_eca: bool = _setting(True, "ECA follows the fusion")
    stem_strided: bool = _setting(False, "the branches have stride 2, and no reduction follows")

    adaptation: bool = _setting(False, "layers 1 to 5 are narrower, layer 2 has larger kernels, and layer 8 goes")
    adaptation_kernel_size: int = _setting(5, "of layer 2's bottlenecks", (3, 5, 7))
    adaptation_keep_layer_8: bool = _setting(False, "layer 8 stays")

    sdep: bool = _setting(False, "SDEP carries backbone P3 to the neck")
    sdep_mode: str = _setting("extra", "beside the plain route, or in its place", ("extra", "replace"))

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, choices, value = setting.name, setting.metadata["choices"], getattr(self, setting.name)
            if isinstance(setting.default, tuple):
                if not isinstance(value, list | tuple) or any(type(v) is not int or v not in choices for v in value):
                    raise ValueError(f"{name} must be a list of values from {_listed(choices)}, got {value!r}")
                value = tuple(sorted(value) if name == "lwga_layers" else value)
                object.__setattr__(self, name, value)
            elif type(value) is not type(setting.default) or value not in choices:
                raise ValueError(f"{name} must be one of {_listed(choices)}, got {value!r}")
            switch = name.partition("_")[0]
            if value != setting.default and not getattr(self, switch):
                raise ValueError(f"{name}={value!r} would have no effect, because {switch} is off")
        if len(self.dlka_kernel_sizes) != 2:
            raise ValueError(f"dlka_kernel_sizes must be two sizes, got {list(self.dlka_kernel_sizes)}")
        if not self.lwga_layers or len(set(self.lwga_layers)) < len(self.lwga_layers):
            raise ValueError(f"lwga_layers must name one layer or more, each once, got {list(self.lwga_layers)}")

    def as_json(self) -> dict[str, Any]:
        """Every setting, as `json.loads` would give it back."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
