import copy
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import steelblocks
from steelblocks.harness.data.images import to_input
from steelblocks.harness.training.batches import Batch
from steelblocks.harness.training.learner import Learner, schedule, start_statistics
from steelblocks.harness.training.loss import detection_loss
from steelblocks.harness.training.processes import Processes
from steelblocks.harness.training.recipe import Recipe


class Tiny(torch.nn.Module):
    """A detector's interface, at no cost."""

    in_channels = 3

    def __init__(self):
        super().__init__()
        self.levels = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.AvgPool2d(s), torch.nn.Conv2d(3, 66, 1, bias=False), torch.nn.BatchNorm2d(66))
            for s in (8, 16, 32)
        )

    def forward(self, images):
        return [level(images) for level in self.levels]


def batch(images=2, size=64):
    boxes = torch.tensor([[4.0, 8, 40, 50, 1, 0], [20, 10, 60, 30, 0, images - 1]])
    return Batch(torch.randint(256, (images, size, size, 1), dtype=torch.uint8), boxes, images)


def test_the_default_schedule():
    recipe = Recipe(epochs=50)

    def cosine(epoch):
        return 0.001 * (0.01 + 0.99 * (1 + math.cos(math.pi * epoch / 50)) / 2)

    assert schedule(recipe, 0, 45) == (0, 0.8, 1)
    assert schedule(recipe, 67, 45) == pytest.approx((cosine(1) * 67 / 135, 0.8 + 0.137 * 67 / 135, 1))
    assert schedule(recipe, 68, 45)[2] == 2
    assert schedule(recipe, 135, 45) == pytest.approx((cosine(3), 0.937, 2))
    assert schedule(recipe, 50 * 45 - 1, 45)[0] == pytest.approx(cosine(49))
    assert schedule(Recipe(epochs=1), 0, 45)[0] == 0.001
    assert schedule(Recipe(epochs=10, schedule="linear"), 5, 1)[0] == pytest.approx(0.001 * (1 - 0.99 / 2))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_steps_equal_a_plain_loop(optimizer):
    recipe = Recipe(
        batch_size=2, step_images=4, warmup_epochs=0, weight_decay=0.1, optimizer=optimizer, learning_rate=0.01
    )
    model, cpu = Tiny(), torch.device("cpu")
    learner, average = Learner(copy.deepcopy(model), recipe, 100, Processes(cpu)), copy.deepcopy(model.state_dict())
    groups = [
        {"params": [level[1].weight for level in model.levels], "weight_decay": 0.1},
        {"params": [p for level in model.levels for p in level[2].parameters()], "weight_decay": 0},
    ]
    if optimizer == "sgd":
        plain = torch.optim.SGD(groups, 0.01, 0.937, nesterov=True)
    else:
        plain = torch.optim.AdamW(groups, 0.01, (0.937, 0.999))
    for number in range(6):
        learner.learn(number, given := batch())
        (detection_loss(model(to_input(given.pixels, 3, cpu)), given.boxes).sum() * 2).backward()
        if number % 2:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 10) > 10
            plain.step()
            plain.zero_grad()
            decay = 0.9999 * (1 - math.exp(-(number + 1) / 2 / 2000))
            for name, value in model.state_dict().items():
                if value.is_floating_point():
                    average[name] = decay * average[name] + (1 - decay) * value
    torch.testing.assert_close(learner.model.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(learner.average.state_dict(), average, rtol=1e-4, atol=1e-5)


def test_started_statistics_make_evaluation_agree_with_training():
    model, given, cpu = Tiny(), batch(16, 128), torch.device("cpu")
    start_statistics(model, given, cpu)
    images = to_input(given.pixels, 3, cpu)
    torch.testing.assert_close(model.eval()(images), model.train()(images), rtol=0.01, atol=1e-4)
    assert model.levels[0][2].momentum == 0.1
    trained = model.levels[0][2].running_var.clone()
    start_statistics(model, batch(), cpu)
    assert torch.equal(model.levels[0][2].running_var, trained)


def test_averaging_over_all_the_steps_gives_their_mean():
    learner = Learner(Tiny(), Recipe(step_images=1, averaging=1), 100, Processes(torch.device("cpu")))
    weights = [learner.model.levels[0][1].weight.clone()]
    for number in range(300, 304):
        learner.learn(number, batch())
        weights.append(learner.model.levels[0][1].weight.clone())
    torch.testing.assert_close(learner.average.levels[0][1].weight, torch.stack(weights).mean(0))


def test_a_settled_average_has_the_mean_of_the_batches_statistics():
    learner, batches = Learner(Tiny(), Recipe(), 100, Processes(cpu := torch.device("cpu"))), [batch(), batch()]
    learner.settle_average(batches)
    *before, norm = learner.average.levels[0]
    maps = torch.nn.Sequential(*before)(to_input(torch.cat([each.pixels for each in batches]), 3, cpu))
    torch.testing.assert_close(norm.running_mean, maps.mean((0, 2, 3)))
    assert (norm.training, norm.momentum) == (False, 0.1)


def test_a_step_reads_no_value():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator)
            return operator(*args, **(kwargs or {}))

    seen, learner = set(), Learner(Tiny(), Recipe(), 1, Processes(torch.device("cpu")))
    with Watch():
        learner.learn(0, batch())
    assert torch.ops.aten._fused_adamw_.default in seen
    assert not seen & {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-llr", "efas-yolo-n"])
def test_graphs_sum_the_same_gradients_as_eager_launches_without_waiting(name):
    model, batches = steelblocks.create_model(name, 2), [batch(images, 128) for images in (4, 4, 3, 4)]
    recipe, results = Recipe(image_size=128, batch_size=4, warmup_epochs=0), []
    for graphs in (False, True):
        learner = Learner(copy.deepcopy(model), recipe, 100, Processes(torch.device("cuda", 0)), graphs)
        learner.scaler = torch.amp.GradScaler(init_scale=1)
        losses = torch.stack([learner.learn(number, given) for number, given in enumerate(batches)])
        gradient = torch.cat([each.flatten() for each in learner.gradients])
        results.append((losses, gradient, [buffer.clone() for buffer in learner.model.buffers()]))
    (losses, gradient, buffers), (graph_losses, graph_gradient, graph_buffers) = results
    torch.testing.assert_close((graph_losses, graph_buffers), (losses, buffers), rtol=2e-2, atol=2e-3)
    assert (graph_gradient - gradient).norm() < 0.1 * gradient.norm()
    pinned = Batch(batches[0].pixels.pin_memory(), batches[0].boxes.pin_memory(), 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for number in range(4, 16):
            learner.learn(number, pinned)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.steps == 1


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_precision_sets_the_maps_dtype_but_not_the_losss_or_the_weights(precision, dtype):
    model, seen = Tiny(), []
    learner = Learner(model, Recipe(precision=precision), 100, Processes(torch.device("cpu")))
    model.register_forward_hook(lambda module, inputs, maps: seen.extend(level.dtype for level in maps))
    assert learner.learn(0, batch()).dtype == torch.float32
    assert seen == [dtype] * 3
    assert {x.dtype for x in (*model.parameters(), *learner.gradients)} == {torch.float32}
