"""What a row of an Ultralytics YAML file may name, and how each is built.

Ultralytics cannot tell a block that it does not know how many channels come in, nor learn how many go out. So its
parser is given a stand-in for each of our rows: a stock layer of the right output width, whose place ours then takes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from steelblocks import DLKA, ECA, LWGA, SDEP, DeformConv2dPack, ModulatedDeformConv2dPack, RepConv, SobelStem
from steelblocks.models import blocks
from steelblocks.ops.reformat import via_channels_last


class Row(NamedTuple):
    source: Any  # a layer's number, or a list of them
    repeats: int
    name: str
    arguments: list[Any]


class Kind(NamedTuple):
    """`build` is given one repeat of the stand-in, the width of the row's last input, and its arguments."""

    stand_in: Callable[[Row], Row]
    build: Callable[..., nn.Module]


def _identity(row: Row) -> Row:
    if not isinstance(row.source, int):
        raise ValueError(f"{row.name} reads one layer, got {row.source}")
    return row._replace(name="nn.Identity", arguments=[])


def _of_width(name: str) -> Callable[[Row], Row]:
    def stand_in(row: Row) -> Row:
        if not row.arguments or type(row.arguments[0]) is not int:
            raise ValueError(f"the first argument of {row.name} must be its output width, got {row.arguments}")
        return _identity(row)._replace(name=name, arguments=row.arguments[:1])

    return stand_in


def _keeps_width(block: Any) -> Kind:
    return Kind(_identity, lambda _stock, width, *args, **kwargs: block(width, *args, **kwargs))


def _sets_width(block: Any) -> Kind:
    def build(stock: Any, width: int, _nominal: int, *args: Any, **kwargs: Any) -> nn.Module:
        return block(width, stock.conv.out_channels, *args, **kwargs)

    return Kind(_of_width("Conv"), build)


class C3k2(blocks.C3k2):
    """Converts Ultralytics' contiguous maps once, where each of its units would."""

    def forward(self, x: Tensor) -> Tensor:
        return via_channels_last(lambda x, _: blocks.C3k2.forward(self, x), x, None)


def _c3k2(
    stock: Any, width: int, _nominal: int, deep: bool = False, *args: Any, lwga: str | None = None, **kwargs: Any
) -> nn.Module:
    out_channels = stock.cv2.conv.out_channels
    deep = deep or hasattr(stock.m[0], "cv3")  # as the larger scales make every C3k2
    block = C3k2(width, out_channels, len(stock.m), deep, *args, **kwargs)
    block.lwga = LWGA(out_channels, lwga) if lwga else None
    return block


def _c2psa(stock: Any, width: int, _nominal: int, *args: Any, outer_skip: bool = False, **kwargs: Any) -> nn.Module:
    if stock.cv2.conv.out_channels != width:
        raise ValueError(f"it keeps its input's width, but is asked for {stock.cv2.conv.out_channels}")
    return blocks.C2PSA(width, len(stock.m), lambda half: DLKA(half, *args, **kwargs), outer_skip)


class Concat(blocks.Concat):
    """Takes its maps in a list, as Ultralytics passes them."""

    def forward(self, maps: list[Tensor]) -> Tensor:  # type: ignore[override]
        return super().forward(*maps)


def _concat_stand_in(row: Row) -> Row:
    if isinstance(row.source, int) or len(row.source) != 2 or row.repeats != 1:
        raise ValueError(f"{row.name} reads two layers, once, got {row.source} and {row.repeats} repeats")
    is_replaced = "replace" in row.arguments or {"mode": "replace"} in row.arguments
    return Row([*row.source, *([] if is_replaced else row.source[1:])], 1, "Concat", [1])


def _concat(_stock: Any, width: int, mode: str = "extra") -> nn.Module:
    if mode not in ("extra", "replace"):
        raise ValueError(f"mode must be 'extra' or 'replace', got {mode!r}")
    return Concat(SDEP(width), replace=mode == "replace")


KINDS = {
    **{block.__name__: _keeps_width(block) for block in (DLKA, LWGA, ECA, SDEP)},
    **{
        block.__name__: _sets_width(block)
        for block in (RepConv, SobelStem, DeformConv2dPack, ModulatedDeformConv2dPack)
    },
    "C3k2": Kind(_of_width("C3k2"), _c3k2),
    "C2PSA_DLKA": Kind(_of_width("C2f"), _c2psa),  # a stock C2PSA would want enough channels for its heads
    "Concat_SDEP": Kind(_concat_stand_in, _concat),
}
