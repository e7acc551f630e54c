"""Task-aligned assignment and the detection loss.

True boxes are one flat list for the batch, and each has `CLAIMS` slots for positive points. A slot that is not used
has weight 0. So every shape is known on the host, nothing waits for the device, and no image is padded to the fullest.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.models.head import BINS, STRIDES

TERMS = ("box", "class", "dfl")
CLAIMS = 10
TAUGHT_POINTS = 128
LEAST_SIDE = 16  # a narrower box is widened to this when its candidates are chosen
EPS = 1e-7
PAIRS = 2**22  # of a box and a point, that are compared at once; each takes about 70 bytes


def complete_iou(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """Of boxes given as four tensors each, x1, y1, x2 and y2, which broadcast."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a, b
    a_width, a_height, b_width, b_height = ax2 - ax1, ay2 - ay1 + EPS, bx2 - bx1, by2 - by1 + EPS
    shared = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu() * (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    iou = shared / (a_width * a_height + b_width * b_height - shared + EPS)
    diagonal = (ax2.maximum(bx2) - ax1.minimum(bx1)).square() + (ay2.maximum(by2) - ay1.minimum(by1)).square() + EPS
    distance = ((ax1 + ax2 - (bx1 + bx2)).square() + (ay1 + ay2 - (by1 + by2)).square()) / 4
    shape = ((a_width / a_height).atan() - (b_width / b_height).atan()).square() * (4 / math.pi**2)
    return iou - distance / diagonal - shape * (shape / (shape - iou + (1 + EPS))).detach()


@functools.lru_cache(8)
def _anchors(sizes: tuple[torch.Size, ...], device: torch.device) -> Tensor:
    """3×points: x and y in pixels, and the stride."""
    levels = []
    for (height, width), stride in zip(sizes, STRIDES, strict=True):
        y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
        levels.append(torch.stack([x, y, torch.ones_like(x)]).flatten(1) * stride)
    return torch.cat(levels, 1).to(device)


def _corners(distances: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
    left, top, right, bottom = distances.unbind(-1)
    return [x - left, y - top, x + right, y + bottom]


@torch.no_grad()
def assign(logits: Tensor, anchors: Tensor, truth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each slot: its point's index in the flattened batch, the true box that the point goes to, and its weight.

    Args:
        logits: N×points×(4·BINS+classes).
        truth: As `Batch.boxes`, with one row at least.
    """
    (count, points, _), boxes, device = logits.shape, len(truth), logits.device
    x, y, stride = anchors
    label, image = truth[:, 4].long(), truth[:, 5].long()
    sides = logits[..., : 4 * BINS].unflatten(2, (4, BINS))
    distances = sides.softmax(3) @ torch.arange(BINS, dtype=logits.dtype, device=device)
    predicted = _corners(distances * stride[:, None], x, y)
    root_scores = logits[..., 4 * BINS :].contiguous().sigmoid().sqrt_()

    def inside(low: Tensor, high: Tensor, at: Tensor) -> Tensor:
        return (at - (low + high) / 2).abs() < (high - low).clamp(min=LEAST_SIDE) / 2

    def match(box: Tensor | slice, point: Tensor | slice, edges: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Whether a point is a box's candidate, their overlap and their alignment. With slices, for every pair."""
        candidate = inside(edges[0], edges[2], x[point]) & inside(edges[1], edges[3], y[point])
        overlap = complete_iou(edges, [edge[image[box], point] for edge in predicted]).relu_().mul_(candidate)
        cube = overlap.pow(3)
        return candidate, overlap, root_scores[image[box], point, label[box]].mul_(cube).mul_(cube)

    # A contested point goes to the box that it overlaps most, the first of equals. Rivals are compared on one integer:
    # the overlap's bits, which order as the overlap does, above the box's number counted from the end.
    from_end, best = torch.arange(boxes - 1, -1, -1, device=device), image.new_zeros(count, points)
    claimed, used = image.new_empty(boxes, CLAIMS), image.new_empty(boxes, CLAIMS, dtype=torch.bool)
    for start in range(0, boxes, step := max(1, PAIRS // points)):
        some = slice(start, start + step)
        candidate, overlap, alignment = match(some, slice(None), truth[some, :4, None].unbind(1))
        claimed[some] = alignment.topk(CLAIMS).indices
        used[some] = candidate.gather(1, claimed[some])
        rank = (overlap.view(torch.int32).long() << 32).add_(from_end[some, None])
        best.scatter_reduce_(0, image[some, None].expand_as(rank), rank, "amax")

    where, used = (claimed + image[:, None] * points).flatten(), used.flatten()
    slot = torch.arange(boxes * CLAIMS, device=device)
    claims = where.new_zeros(count * points).index_add_(0, where, used.long())
    first_slot = where.new_full((count * points,), len(slot))
    first_slot.scatter_reduce_(0, where, slot.masked_fill(~used, len(slot)), "amin")
    if len(slot) > count * points:  # a slot for each point is then enough
        where = torch.arange(count * points, device=device)
        slot = first_slot.clamp(max=len(slot) - 1)
    winner = boxes - 1 - (best.flatten()[where] & 0xFFFFFFFF)
    owner = torch.where(claims[where] > 1, winner, slot // CLAIMS)
    used = first_slot[where] == slot

    _, overlap, alignment = match(owner, where % points, truth[owner, :4].unbind(1))
    alignment, overlap = alignment * used, overlap * used

    def largest(values: Tensor) -> Tensor:
        return values.new_zeros(boxes).scatter_reduce_(0, owner, values, "amax")[owner]

    return where, owner, alignment * largest(overlap) / (largest(alignment) + 1e-9)


def detection_loss(
    maps: Sequence[Tensor],
    truth: Tensor,
    add_up: Callable[[Tensor], Tensor] = lambda total: total,
    taught: Tensor | None = None,
) -> Tensor:
    """The three `TERMS`, with their gains. Training descends their sum times the number of images.

    Args:
        maps: A detector's output in training mode.
        truth: As `Batch.boxes`.
        add_up: Sums a value over the processes that share the batch; the terms are then this process's share.
        taught: A teacher's output in evaluation mode, which then counts as much as the truth.
    """
    logits = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1).float()
    anchors = _anchors(tuple(level.shape[2:] for level in maps), logits.device)
    terms = _label_loss(logits, anchors, truth, add_up)
    return terms if taught is None else (terms + _teacher_loss(logits, anchors, taught, add_up)) / 2


def _label_loss(logits: Tensor, anchors: Tensor, truth: Tensor, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if len(truth):
        where, owner, weight = assign(logits, anchors, truth)
    else:
        where = owner = truth.new_empty(0, dtype=torch.long)
        weight = truth.new_empty(0)
    chosen, targets = logits.flatten(0, 1).index_select(0, where), truth[owner]

    # Binary cross-entropy is softplus(logit) − target·logit, and the target is 0 but at the positives.
    hits = chosen.gather(1, 4 * BINS + targets[:, 4:5].long()).squeeze(1)
    class_loss = F.softplus(logits[..., 4 * BINS :].contiguous()).sum() - (weight * hits).sum()
    return _terms(class_loss, chosen, anchors[:, where % logits.shape[1]], targets[:, :4], weight, add_up)


def _teacher_loss(logits: Tensor, anchors: Tensor, taught: Tensor, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    """The teacher's scores are the targets at every point, and its boxes at each picture's `TAUGHT_POINTS` best."""
    taught, (count, points, _) = taught.transpose(1, 2), logits.shape
    class_loss = F.binary_cross_entropy_with_logits(logits[..., 4 * BINS :], taught[..., 4:], reduction="sum")
    weight, best = taught[..., 4:].amax(2).topk(min(TAUGHT_POINTS, points))
    where = (best + torch.arange(count, device=best.device)[:, None] * points).flatten()
    centres, sizes = taught.flatten(0, 1)[where, :4].chunk(2, 1)
    boxes, chosen = (
        torch.cat([centres - sizes / 2, centres + sizes / 2], 1),
        logits.flatten(0, 1).index_select(0, where),
    )
    return _terms(class_loss, chosen, anchors[:, best.flatten()], boxes, weight.flatten(), add_up)


def _terms(
    class_loss: Tensor,
    chosen: Tensor,
    anchors: Tensor,
    boxes: Tensor,
    weight: Tensor,
    add_up: Callable[[Tensor], Tensor],
) -> Tensor:
    """`chosen` are the logits of the points that are to give `boxes`, and `anchors` are theirs."""
    x, y, stride = anchors
    x, y, edges = x / stride, y / stride, (boxes / stride[:, None]).unbind(1)
    bins = torch.arange(BINS, dtype=chosen.dtype, device=chosen.device)
    log_shares = chosen[:, : 4 * BINS].unflatten(1, (4, BINS)).log_softmax(2)
    box_loss = (weight * (1 - complete_iou(_corners(log_shares.exp() @ bins, x, y), edges))).sum()

    distances = torch.stack([x - edges[0], y - edges[1], edges[2] - x, edges[3] - y], 1).clamp(0, BINS - 1.01)
    wanted_shares = (1 - (distances[..., None] - bins).abs()).relu()
    dfl_loss = -(weight * (wanted_shares * log_shares).sum((1, 2))).sum() / 4

    return torch.stack([7.5 * box_loss, 0.5 * class_loss, 1.5 * dfl_loss]) / add_up(weight.sum()).clamp(min=1)
