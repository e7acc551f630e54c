"""The training step and its state: the optimiser, its schedule and the moving average of the weights.

No step reads a value from the device, but Muon's, which asks whether the gradients overflowed.
"""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from steelblocks._torch import lerp_each, zero_each
from steelblocks.harness.checkpoint import channels_of
from steelblocks.harness.data.images import to_input
from steelblocks.harness.scaling import Size
from steelblocks.harness.training.batches import Batch
from steelblocks.harness.training.distill import Teachers
from steelblocks.harness.training.graphs import HalfPrecision
from steelblocks.harness.training.loss import detection_loss
from steelblocks.harness.training.optimizers import MOMENTUM, STATE_KEYS, make_optimizer
from steelblocks.harness.training.processes import Processes
from steelblocks.harness.training.recipe import Recipe, check_number
from steelblocks.nn.lwga import LWGA


def schedule(recipe: Recipe, number: int, per_epoch: int) -> tuple[float, float, int]:
    """For a run's `number`-th batch: the learning rate, SGD's momentum, and the batches that make one step."""
    done = number // per_epoch / recipe.epochs
    left = (1 + math.cos(math.pi * done)) / 2 if recipe.schedule == "cosine" else 1 - done
    warmup = min(recipe.warmup_epochs, recipe.epochs - 1) * per_epoch
    warmth = number / warmup if number < warmup else 1
    batches = max(1, round(1 + warmth * (recipe.step_images / recipe.batch_size - 1)))
    return recipe.learning_rate * (0.01 + 0.99 * left) * warmth, 0.8 + warmth * (MOMENTUM - 0.8), batches


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]


def _padded(model: nn.Module, images: Tensor) -> Tensor:
    """LWGA pools a small image down to one value, which BatchNorm refuses. A copy beside it changes no statistic."""
    alone = len(images) == 1 and max(images.shape[2:]) < 128 and any(isinstance(m, LWGA) for m in model.modules())
    return torch.cat([images, images]) if alone else images


@torch.no_grad()
def _measure_statistics(
    model: nn.Module, batches: Iterable[Batch], device: torch.device, kept: Callable[[nn.BatchNorm2d], Any]
) -> None:
    """Sets each BatchNorm's running statistics to the mean of the batches', unless they are to be `kept`."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)}
    model.to(device).train()
    for count, batch in enumerate(batches, 1):
        for norm in momenta:
            norm.momentum = 0.0 if kept(norm) else 1 / count
        model(_padded(model, to_input(batch.pixels, channels_of(model), device)))
    for norm, momentum in momenta.items():
        norm.momentum = momentum


def start_statistics(model: nn.Module, batch: Batch, device: torch.device) -> None:
    """Sets the running statistics of each BatchNorm that has never run to one batch's.

    They start at variance 1, a thousand times what steel gives some layers, and would need hundreds of batches to
    forget it. Until then, validation scores and checkpoints would be wrong, however well the model had learnt.
    """
    _measure_statistics(model, [batch], device, kept=lambda norm: norm.num_batches_tracked)


class Learner:
    """Trains `model` in place. `average` is the model to validate and to keep.

    Args:
        size: Of the batches' pictures, if they are not the recipe's square.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        per_epoch: int,
        processes: Processes,
        cuda_graphs: bool = True,
        size: Size | None = None,
        teachers: Teachers | None = None,
    ) -> None:
        self.recipe, self.per_epoch, self.processes, self.teachers = recipe, per_epoch, processes, teachers
        device, on_gpu = processes.device, processes.device.type == "cuda"
        if on_gpu and recipe.precision != "fp32":
            raise ValueError(f"precision {recipe.precision} is for the CPU; a GPU trains under fp16 autocast")
        self.model = model.to(device)
        model.train()  # not chained: some models' `train` returns nothing
        if on_gpu:
            self.model.to(memory_format=torch.channels_last)
        self.average = copy.deepcopy(model).requires_grad_(False)
        self.average.eval()
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.gradients = [torch.zeros_like(p) for p in self.parameters.values()]
        for parameter, gradient in zip(self.parameters.values(), self.gradients, strict=True):
            parameter.grad = gradient
        self.tracked = _floats(self.average), _floats(model)
        self.optimizer = make_optimizer(list(self.parameters.values()), recipe)
        self.scaler = torch.amp.GradScaler(device.type, enabled=on_gpu)
        self.steps = self.pending = 0
        self.forward: nn.Module = model
        if on_gpu:
            share = len(range(processes.rank, recipe.batch_size, processes.count))
            width, height = size or (recipe.image_size, recipe.image_size)
            blank = torch.zeros(share, height, width, 1, dtype=torch.uint8)
            example = _padded(model, to_input(blank, channels_of(model), device))
            self.forward = HalfPrecision(model, example if cuda_graphs else None)
        if processes.count > 1:
            self.forward = DistributedDataParallel(self.forward, broadcast_buffers=False)

    def learn(self, number: int, batch: Batch) -> Tensor:
        """Takes a run's `number`-th batch. Gives this process's share of the loss terms."""
        device = self.processes.device
        images = _padded(self.model, to_input(batch.pixels, channels_of(self.model), device))
        with torch.autocast("cpu", torch.bfloat16, enabled=self.recipe.precision == "bf16"):
            maps = self.forward(images)
        if len(images) > len(batch.pixels):
            maps = [level[:1] for level in maps]
        taught = self.teachers(number, batch.pixels) if self.teachers else None
        terms = detection_loss(maps, batch.boxes.to(device, non_blocking=True), self.processes.add_up, taught)
        # The processes' gradients are averaged, and their shares should add up.
        self.scaler.scale(terms.sum() * (batch.total * self.processes.count)).backward()
        rate, momentum, batches = schedule(self.recipe, number, self.per_epoch)
        self.pending += 1
        if self.pending >= batches or number + 1 == self.recipe.epochs * self.per_epoch:
            self._step(rate, momentum)
        return terms.detach()

    @torch.no_grad()
    def _step(self, rate: float, momentum: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
            if "momentum" in group:
                group["momentum"] = momentum
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters.values(), 10.0, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        # Fused optimisers do not say that they wrote, and whatever caches packed weights must know.
        torch.autograd.graph.increment_version(self.parameters.values())
        zero_each(self.gradients)
        self.steps, self.pending = self.steps + 1, 0
        newest = 1 - 0.9999 * (1 - math.exp(-self.steps / 2000))
        lerp_each(*self.tracked, min(newest, 1 / (1 + self.recipe.averaging * self.steps)))

    def settle_average(self, batches: Iterable[Batch]) -> None:
        """Gives it statistics of its own. While weights move fast, averaged statistics do not fit them."""
        _measure_statistics(self.average, batches, self.processes.device, kept=lambda norm: False)
        self.average.eval()

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self.tracked[1]]).all())

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """All that `restore` needs beside the average: numbers and tensors."""
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for (name, parameter), gradient in zip(self.parameters.items(), self.gradients, strict=True):
            tensors |= {f"{key}/{name}": value for key, value in self.optimizer.state.get(parameter, {}).items()}
            if self.pending:
                tensors[f"gradient/{name}"] = gradient
        return {"steps": self.steps, "pending": self.pending, "scaler": self.scaler.state_dict()}, tensors

    @torch.no_grad()
    def restore(self, numbers: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """For a learner that was built on the average that was saved with this state."""
        keys = {path.partition("/")[0] for path in tensors} - {"model", "gradient"}
        if keys and keys != STATE_KEYS[self.recipe.optimizer]:  # there are none before the first step
            raise ValueError(f"its optimiser is not {self.recipe.optimizer}")
        for name in ("steps", "pending"):
            check_number(name, numbers[name], int, 0, math.inf)
        self.steps, self.pending = numbers["steps"], numbers["pending"]
        if numbers["scaler"]:
            self.scaler.load_state_dict(numbers["scaler"])
        self.model.load_state_dict({name: tensors[f"model/{name}"] for name in self.model.state_dict()})
        gradients = dict(zip(self.parameters, self.gradients, strict=True))
        for path, value in tensors.items():
            key, _, name = path.partition("/")
            if key == "gradient":
                gradients[name].copy_(value)
            elif key != "model":
                # A fused optimiser walks memory, so its moments must be laid out as the parameter is.
                parameter = self.parameters[name]
                like = parameter if value.dim() else parameter.new_empty(())
                self.optimizer.state[parameter][key] = torch.empty_like(like).copy_(value)
