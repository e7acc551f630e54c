"""The whole LWGA block as a `Plan` for each pass, with the branches side by side. See `ops.lwga_block`.

Backward reads the maps that forward left in its scratch buffer, and sums all the parameters' gradients in one launch.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from steelblocks.ops.lwga import Layers, layers_of
from steelblocks.ops.lwga_block import Settings, fits

from . import dense, lwga_context, norm_act, pixel_mlp, strip_gate, track
from .batched import copy_all, sum_all
from .dot import conv_precision, matmul_precision
from .launch import block_size, cdiv
from .pixels import empty_pixels, sized_jit
from .replay import NotRepeatableError, Plan, side_by_side, signature
from .rows import as_norm, read_rows, write_rows

_MOST_PLANS = 256
_plans: dict[Hashable, Plan | None] = {}


@sized_jit
def _join(parts, skip, result, count, PART: tl.constexpr, PIXELS: tl.constexpr, BLOCK: tl.constexpr):
    pixel, channel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = read_rows((skip,), 4 * PART, 4 * PART, pixel, channel, count).to(tl.float32)
    write_rows(result, 4 * PART, pixel, channel, count, total + read_rows(parts, PART, PART, pixel, channel, count))


def _rows(x: Tensor) -> Tensor:
    """A channels-last map with the strides that the kernels expect, which torch leaves open for a side of 1."""
    _, channels, height, width = x.shape
    return x.as_strided(x.shape, (height * width * channels, 1, width * channels, channels))


def _prepared(x: Tensor, layers: Layers, settings: Settings) -> list[Any]:
    """Copies of x, the MLPs' four weights and the local one, or None where no copy is needed; and then the taps."""
    large = [x, layers.point[0], layers.point[5], layers.mixer[0], layers.mixer[5], layers.local[0]]
    rows = {i: t.permute(0, 2, 3, 1) for i, t in enumerate(large)}
    rows = {i: t for i, t in rows.items() if t.dtype != settings.dtype or not t.is_contiguous()}
    taps = [weight[:, 0].permute(1, 2, 0) for weight in layers.unit[2:6:2] if settings.mode == "conv"]
    sources = {i: t.view(-1, t.shape[1] * t.shape[2] if i else 1, t.shape[3]) for i, t in rows.items()}
    copies = copy_all([sources.pop(0)], [settings.dtype]) if 0 in sources else []
    copies += copy_all([*sources.values(), *taps], [settings.dtype] * len(sources) + [torch.float32] * len(taps))
    made = {i: copy.view(t.shape).permute(0, 3, 1, 2) for (i, t), copy in zip(rows.items(), copies, strict=False)}
    return [*map(made.get, range(len(large))), copies[len(rows) :]]


def _lowered(x: Tensor, layers: Layers, prepared: Sequence[Any]) -> tuple[Sequence[Tensor], Any, Any, Tensor]:
    """In the dtype to compute in: x's quarters, both MLPs' tensors, and the local weight."""
    large = x, layers.point[0], layers.point[5], layers.mixer[0], layers.mixer[5], layers.local[0]
    x, *weights = (t if copy is None else copy for t, copy in zip(large, prepared, strict=False))
    point, mixer = (weights[0], *layers.point[1:5], weights[1]), (weights[2], *layers.mixer[1:5], weights[3])
    return _rows(x).chunk(4, 1), pixel_mlp.Layers(*point), pixel_mlp.Layers(*mixer), weights[4]


def _infer(settings: Settings, x: Tensor, *tensors: Any) -> tuple[list[Tensor], None]:
    x, layers, eps = _rows(x), layers_of(tensors), settings.eps
    prepared = _prepared(x, layers, settings)
    quarters, point, mixer, local = _lowered(x, layers, prepared)
    local_norm, context_norm = as_norm(*layers.local_norm, eps=eps[3]), as_norm(*layers.norm, eps=eps[5])
    inner_norms = as_norm(*point[1:5], eps=eps[0]), as_norm(*mixer[1:5], eps=eps[1])

    def near() -> list[Any]:
        point_terms, *terms = pixel_mlp.fold([*inner_norms, as_norm(*layers.outer, eps=eps[2])])
        gated = pixel_mlp.run(quarters[:1], point, [point_terms], gated=True)
        return [gated, dense.convolve(quarters[1], local, layers.local[1], norm=local_norm, gelu=True), terms]

    context, strips, (gated, nearby, terms) = side_by_side(
        lambda: lwga_context.infer(quarters[3], settings.mode, layers.unit, prepared[-1], context_norm),
        lambda: strip_gate.infer(quarters[2], layers.strips[0], as_norm(*layers.strips[1:], eps=eps[4])),
        near,
    )
    return [pixel_mlp.run([gated, nearby, strips, context], mixer._replace(skip=x), terms, False, x.dtype)], None


def _train(settings: Settings, x: Tensor, *tensors: Any) -> tuple[list[Tensor], Any]:
    """The layers' tensors are followed by each norm's running mean, variance and count."""
    x, layers, eps = _rows(x), layers_of(tensors[:-18]), settings.eps
    prepared = _prepared(x, layers, settings)
    quarters, point, mixer, local = _lowered(x, layers, prepared)

    def near() -> list[Any]:
        raw = dense.convolve(quarters[1], local, layers.local[1])
        normalised = norm_act.forward(raw, *layers.local_norm, None, eps=[eps[3]], activation="gelu")
        return [pixel_mlp.train(quarters[:1], point, eps[0], gated=True), [*normalised, raw]]

    context, strips, (gated, nearby) = side_by_side(
        lambda: lwga_context.forward(quarters[3], settings.mode, layers.unit, prepared[-1], layers.norm, eps[5]),
        lambda: strip_gate.forward(quarters[2], *layers.strips, eps=eps[4]),
        near,
    )
    mixed = pixel_mlp.train([gated[0], nearby[0], strips[0], context[0]], mixer, eps[1], False, x.dtype)
    result, outer = norm_act.forward(mixed[0], *layers.outer, x, eps=[eps[2]], activation="none")
    statistics = gated[1], mixed[1], outer[0], nearby[1][0], strips[1][0], context[2][0]
    counts = [t.numel() // t.shape[1] for t in (x, x, x, x, strips[2], context[1])]
    if 1 in counts:
        raise NotRepeatableError("BatchNorm refuses a single value")
    buffers, unbias = (tensors[-18::3], tensors[-17::3], tensors[-16::3]), [count / (count - 1) for count in counts]
    track.update_all(list(zip(statistics, *buffers, settings.momenta, unbias, strict=True)))
    return [result], (prepared, gated, nearby, strips, context, mixed, outer)


def _backward(
    settings: Settings, forward: Plan, grad: Tensor, scratch: Tensor, x: Tensor, *tensors: Any
) -> tuple[list[Tensor], Any]:
    """Keeps the shape, strides and start of each parameter's gradient in the second result."""
    grad, x, layers, eps = _rows(grad), _rows(x), layers_of(tensors), settings.eps
    prepared, gated, nearby, strips, context, mixed, outer = forward.kept(scratch)
    quarters, point, mixer, local = _lowered(x, layers, prepared)
    needs = [True] * 3 + [False] * 3
    outer_grads: list[Any] = norm_act.backward(
        grad, [outer], needs, mixed[0], *layers.outer, None, eps=[eps[2]], activation="none"
    )
    parts = [gated[0], nearby[0], strips[0], context[0]]
    joined, *mixer_grads = pixel_mlp.gradients(outer_grads[0], mixed[1], mixed[2], parts, mixer, eps[1])
    above = joined.chunk(4, 1)

    def near() -> list[Any]:
        grad_raw: Any
        grad_raw, *norm_grads, _ = norm_act.backward(
            above[1], nearby[1:2], needs, nearby[2], *layers.local_norm, None, eps=[eps[3]], activation="gelu"
        )
        grad_x = dense.convolve(grad_raw, local, transposed=True)
        local_grads = [grad_x, *dense.parameter_grads(quarters[1], grad_raw, *layers.local), *norm_grads]
        return [pixel_mlp.gradients(above[0], gated[1], gated[2], quarters[:1], point, eps[0], gated=True), local_grads]

    (grad_context, norm_grads, unit_grads), strip_grads, (point_grads, local_grads) = side_by_side(
        lambda: lwga_context.backward(
            above[3], quarters[3], settings.mode, layers.unit, prepared[-1], layers.norm, eps[5], context[1:]
        ),
        lambda: strip_gate.gradients(above[2], strips[1:], [True, *needs[:5]], quarters[2], *layers.strips, eps=eps[4]),
        near,
    )
    grad_x, count, block = empty_pixels(x, *x.shape), x.numel() // x.shape[1], block_size(x.shape[1], 16, 256)
    grid = cdiv(count, 2048 // block), cdiv(x.shape[1], block)
    through = point_grads[0], local_grads[0], strip_grads[0], grad_context
    _join[grid](through, grad, grad_x, count, x.shape[1] // 4, 2048 // block, block)
    grads = point_grads[1:], mixer_grads, outer_grads[1:], local_grads[1:], strip_grads[1:], norm_grads, unit_grads
    parameters = [t for t in tensors if t is not None]
    partials = [t.view(-1, p.numel()) for t, p in zip(_present(itertools.chain(*grads)), parameters, strict=True)]
    dtypes = {p.dtype for p in parameters}
    sums, starts = sum_all(partials, dtypes.pop() if len(dtypes) == 1 else torch.float32)
    return [grad_x, sums], [(p.shape, p.stride(), start) for p, start in zip(parameters, starts, strict=True)]


def _present(tensors: Any) -> list[Tensor]:
    return [t for t in tensors if t is not None]


def _run(
    function: Callable[..., Any], leading: tuple[Any, ...], tensors: Sequence[Any], overlap: bool
) -> tuple[Plan, list[Tensor]] | None:
    """The plan for `function(*leading, *tensors)`, and what a call of it gives."""
    present, pattern = _present(tensors), bytes([t is None for t in tensors])
    addresses = list(map(Tensor.data_ptr, present))
    precision = leading[0].dtype is torch.float32 and (conv_precision(), matmul_precision())
    key = function, leading, pattern, precision, signature(present, addresses)
    if (plan := _plans.get(key)) is None and key not in _plans:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(function, leading, tensors)
    return (plan, plan(present, addresses, overlap)) if plan else None


def _plan(function: Callable[..., Any], leading: tuple[Any, ...], tensors: Sequence[Any]) -> Plan | None:
    def with_gaps(*present: Tensor) -> Any:
        remaining = iter(present)
        return function(*leading, *(None if t is None else next(remaining) for t in tensors))

    if function is _backward:
        return Plan(with_gaps, _present(tensors))
    if math.prod(tensors[0].shape) >= 1 << 29 or not fits(leading[0], *tensors):  # some offsets are 32-bit
        return None
    try:
        return Plan(with_gaps, _present(tensors))
    except NotRepeatableError:
        return None


def forward(settings: Settings, x: Tensor, *tensors: Any) -> tuple[Plan, list[Tensor]] | None:
    """The plan, its result and its scratch buffer; or None for tensors that the block cannot take in one piece."""
    # Outside a graph, these kernels finish as fast as they can be launched, and more streams would only cost time.
    overlap = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return _run(_train if settings.momenta else _infer, (settings,), (x, *tensors), overlap)


def backward(settings: Settings, plan: Plan, grad: Tensor, scratch: Tensor, x: Tensor, *tensors: Any) -> list[Any]:
    """The gradients of x and of each tensor. Those of the parameters share their memory."""
    grad, x = (t.contiguous(memory_format=torch.channels_last) for t in (grad, x))
    ran = _run(_backward, (settings, plan), (grad, scratch, x, *tensors), overlap=True)
    assert ran is not None
    (grad_x, sums, _), layouts = ran[1], iter(ran[0].kept())
    return [grad_x, *[t if t is None else sums.as_strided(*next(layouts)) for t in tensors]]
