"""What every operation shares: registration with torch.library, autograd, and the choice of kernel or reference.

An operation takes tensors (or None) by position and options by keyword, and gives a list of tensors. The first is its
result: the only one with a gradient, and as a rule a map with the first tensor's dtype and memory format. Batch
statistics may follow. A kernel may add tensors that only its backward pass reads.

A back end's module for the operation has the first of these functions, and those of the others that it needs:

    forward(*tensors, **options) -> list of tensors, as `outputs` describes them
    backward(grad, extras, needs, *tensors, **options) -> one gradient for each tensor; None where `needs` is False
    refusal(*tensors, **options) -> why its kernels do not take this call, or None; torch.compile traces it
    saved(*tensors, **options) -> uninitialised tensors like those that its `forward` adds after `outputs`

`extras` is all that forward gave after the result, with the same strides. The result and the gradients may come back in
any floating dtype and layout; they are converted here. No kernel sees fp64, or a first tensor without elements.

An operation with BatchNorms is also given `running`, which has each one's buffers or None. That is no option, since a
registered operator changes none of its tensors. A back end with a `track` kernel moves the buffers with that. In a
plain call any other's `forward` gets `running`, and moves them in its last launch. Otherwise PyTorch moves them.
If a kernel cannot be built, the reference does its work.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from steelblocks import _torch, backends
from steelblocks._torch import is_transformed
from steelblocks.layout import is_channels_last, memory_format, with_format
from steelblocks.ops.track import KERNEL_DTYPES, Running, buffers_for_kernels, track
from steelblocks.parameters import PLAIN_TYPES
from steelblocks.tracing import is_exporting

Tensors = Sequence[Tensor | None]
Options = dict[str, Any]
Buffers = Sequence[Running | None]

OPERATIONS: dict[Any, "Operation"] = {}  # by the operators that they register

_LIBRARY = torch.library.Library("steelblocks", "DEF")
_PLAIN_TYPES = {*PLAIN_TYPES, type(None)}


def _observed(tensors: Tensors) -> bool:
    """True if a tracer, a counter or a tensor subclass must see the registered operator. Others skip its cost."""
    return _torch.count_dispatch_modes() > 0 or not _PLAIN_TYPES.issuperset(map(type, tensors))


def is_plain_call(tensors: Tensors) -> bool:
    """True if no compiler, exporter, transform or observer needs to see what is done to these tensors."""
    return not (torch.compiler.is_compiling() or is_exporting() or is_transformed() or _observed(tensors))


def on_current_device(x: Tensor) -> bool:
    return not x.is_cuda or x.get_device() == torch.cuda.current_device()


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def for_inference(*tensors: Tensor | None, **options: Any) -> str | None:
    """The `refusal` of kernels that have no backward pass."""
    return "the kernels have no backward pass" if needs_grad(*tensors) else None


def _obstacle(first: Tensor) -> str | None:
    """Why no kernel of any operation takes a call that starts with this tensor."""
    if first.dtype not in KERNEL_DTYPES:
        return "the kernels take fp32, fp16 and bf16"
    if is_exporting() or is_transformed():
        return "an exporter or a transform must see plain PyTorch"
    return "the input is empty" if first.numel() == 0 else None


def autocast(x: Tensor) -> Tensor:
    """`x` as autocast would hand it to a convolution."""
    device = backends.device_type(x)
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.dtype in KERNEL_DTYPES:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _one_or_stacked(statistics: Tensor, *tensors: Tensor | None) -> Sequence[Tensor]:
    return [statistics] if statistics.dim() == 2 else statistics.unbind()


class Operation:
    """An operation with a reference and kernels, registered as `steelblocks::name` and `steelblocks::name_backward`.

    Args:
        name: Also the name of its module in each back end.
        options: The options' part of the schema, such as "int[] stride, float eps".
        reference: The definition, in plain PyTorch. Gives the result and the statistics.
        outputs: Gives uninitialised tensors like those that a kernel's forward gives, with their true strides.
        refusal: Given the arguments, says why no back end's kernels take them, or None. Each may add its own.
        flops: Counts the forward pass's operations for FlopCounterMode. Backward counts as twice that.
        keeps_format: False if the result is not to be given the first tensor's dtype and memory format.
        by_norm: Given the statistics and the tensors, gives each BatchNorm's 2×C share of the statistics.
    """

    def __init__(
        self,
        name: str,
        options: str,
        reference: Callable[..., list[Tensor]],
        outputs: Callable[..., list[Tensor]],
        refusal: Callable[..., str | None] | None = None,
        flops: Callable[..., int] | None = None,
        keeps_format: bool = True,
        by_norm: Callable[..., Sequence[Tensor]] = _one_or_stacked,
    ) -> None:
        self.name, self.reference, self.outputs, self.refusal = name, reference, outputs, refusal
        self.keeps_format, self.by_norm = keeps_format, by_norm
        arguments = "Tensor?[] tensors, str backend" + (f", *, {options}" if options else "")
        tags = (torch.Tag.pt2_compliant_tag,)
        _LIBRARY.define(f"{name}({arguments}) -> Tensor[]", tags=tags)
        _LIBRARY.define(
            f"{name}_backward(Tensor grad, Tensor[] extras, bool[] needs, {arguments}) -> Tensor[]", tags=tags
        )
        forward, backward = getattr(torch.ops.steelblocks, name), getattr(torch.ops.steelblocks, f"{name}_backward")
        self.forward_op, self.backward_op = forward.default, backward.default
        OPERATIONS[self.forward_op] = self
        _LIBRARY.impl(name, self._forward_registered, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._differentiable, "Autograd")
        _LIBRARY.impl(f"{name}_backward", self._backward, "CompositeExplicitAutograd")
        torch.library.register_fake(self.forward_op, self._forward_fake, lib=_LIBRARY)
        torch.library.register_fake(self.backward_op, self._backward_fake, lib=_LIBRARY)
        self._flop_formulas: dict[object, Callable[..., int]] = {}
        if flops is not None:
            self._flop_formulas[forward] = lambda tensors, backend, out_val, **options: flops(*tensors, **options)
            self._flop_formulas[backward] = lambda *args, out_val, **options: 2 * flops(*args[3], **options)

    def _tell_flop_counters(self) -> None:
        """Gives active counters the formulas."""
        for registry in _torch.flop_registries():
            for operator, formula in self._flop_formulas.items():
                registry.setdefault(operator, formula)

    def candidates(self, first: Tensor) -> tuple[str, ...]:
        """The back ends that have kernels for such a first tensor, in order of preference."""
        if _obstacle(first) is not None:
            return ()
        return backends.candidates(backends.choice.name, backends.device_type(first), self.name, first.get_device())

    def backend(self, *tensors: Tensor | None, **options: Any) -> str:
        """The back end that would serve this call."""
        return self._choose(tensors, options)

    def explain(self, *tensors: Any, **options: Any) -> str:
        """The back end that would serve this call, and why none that is preferred to it does."""
        first, chosen, reasons = tensors[0], self._choose(tensors, options), []
        if obstacle := _obstacle(first):
            return f"{chosen}: {obstacle}"
        order = backends.preferences(backends.choice.name, first.device.type)
        if not order:
            return f"{chosen}: the back end {backends.choice.name!r} has no kernels for {first.device.type} tensors"
        for name in itertools.takewhile(chosen.__ne__, order):
            absence = backends.absence_reason(name, self.name, first.get_device())
            reasons.append(f"not {name}: {absence or self._refusal(name, tensors, options)}")
        return "; ".join([chosen, *reasons])

    # On small maps a call's time is Python's, so the private methods pass the tensors and options on without unpacking.
    def _refusal(self, backend: str, tensors: Sequence[Any], options: Options) -> str | None:
        if self.refusal is not None and (reason := self.refusal(*tensors, **options)) is not None:
            return reason
        own = backends.refusal_of(backend, self.name)
        return None if own is None else own(*tensors, **options)

    def _choose(self, tensors: Sequence[Any], options: Options) -> str:
        for name in self.candidates(tensors[0]):
            if self._refusal(name, tensors, options) is None:
                return name
        return "reference"

    def __call__(self, *tensors: Any, running: Buffers = (), **options: Any) -> Sequence[Tensor]:
        return self._run(self._choose(tensors, options), tensors, options, running)

    def by_kernel(self, *tensors: Any, running: Buffers = (), **options: Any) -> Tensor | None:
        """The result, or None if no kernel takes the call: for a block whose own layers can do the work instead."""
        backend = self._choose(tensors, options)
        return None if backend == "reference" else self._run(backend, tensors, options, running)[0]

    def _run(self, backend: str, tensors: Sequence[Any], options: Options, running: Buffers) -> Sequence[Tensor]:
        outputs: Sequence[Tensor]
        statistics: Any
        moved: list[Tensor] = []
        given, compiling = options, torch.compiler.is_compiling()
        if backend == "reference":
            result, *statistics = self.reference(*tensors, **options)
            outputs = [with_format(result, is_channels_last(tensors[0])) if self.keeps_format else result, *statistics]
        elif compiling:
            outputs = self.forward_op(list(tensors), backend, **options)
        elif _observed(tensors):
            self._tell_flop_counters()
            outputs = self.forward_op(list(tensors), backend, **options)
        else:
            moved = buffers_for_kernels(running, tensors[0]) if any(running) else []
            if moved and not backends.has_kernels(backend, "track"):
                given = {**options, "running": running}
            launch = self._profiled_launch if _torch.is_profiling() else self.launch
            if needs_grad(*tensors):
                outputs = _apply((self, launch, backend, options, given), *tensors)
            else:
                outputs = launch(tensors, backend, given)
        if not compiling:
            for served in backends.records:
                served.setdefault(self.name, set()).add("reference" if self._has_failed(backend) else backend)
        if any(running) and (given is options or self._has_failed(backend)):
            tracker = backend if moved and given is options else "reference"
            for statistics, buffers in zip(self.by_norm(outputs[1], *tensors), running, strict=False):
                if buffers is not None:
                    track(statistics, buffers, tracker)
        if moved:
            _torch.increment_versions(moved)
        return outputs

    def _has_failed(self, backend: str) -> bool:
        return (backend, self.name) in backends.failed

    def launch(self, tensors: Sequence[Any], backend: str, options: Options) -> list[Tensor]:
        """A back end's forward pass, out of sight of autograd and of any observer."""
        first = tensors[0]
        if first.is_cuda and not on_current_device(first):
            with torch.cuda.device_of(first):
                return self.launch(tensors, backend, options)
        if backends.failed and self._has_failed(backend):
            return self.stand_in(tensors, backend, options)
        try:
            outputs = backends.kernels_of(backend, self.name).forward(*tensors, **options)
        except backends.KernelError as error:
            backends.give_up(backend, self.name, error)
            return self.stand_in(tensors, backend, options)
        result, layout = outputs[0], memory_format(first)
        if self.keeps_format and (result.dtype != first.dtype or not result.is_contiguous(memory_format=layout)):
            outputs[0] = result.to(first.dtype, memory_format=layout, copy=True)
        return outputs

    def _profiled_launch(self, tensors: Sequence[Any], backend: str, options: Options) -> list[Tensor]:
        """Under the name that the profiler would give the registered operator."""
        with _torch.profiler_range(f"steelblocks::{self.name}", [x for x in tensors if x is not None]):
            return self.launch(tensors, backend, options)

    def stand_in(self, tensors: Sequence[Any], backend: str, options: Options) -> list[Tensor]:
        """The reference's outputs in the form of a kernel's, which autograd or a compiled graph already counts on."""
        options = {name: value for name, value in options.items() if name != "running"}
        outputs = self._forward_fake(tensors, backend, **options)
        for output, values in zip(outputs, self.reference(*tensors, **options), strict=False):
            output.copy_(values)
        return outputs

    def _forward_registered(self, tensors: Tensors, backend: str, **options: Any) -> list[Tensor]:
        return self.launch(tensors, backend, options)

    def _forward_fake(self, tensors: Tensors, backend: str, **options: Any) -> list[Tensor]:
        saved = getattr(backends.kernels_of(backend, self.name), "saved", None)
        return self.outputs(*tensors, **options) + ([] if saved is None else saved(*tensors, **options))

    def _below_autograd(self, tensors: Tensors, backend: str, options: Options) -> list[Tensor]:
        with _torch.below_autograd():
            return self.forward_op(list(tensors), backend, **options)

    def _differentiable(self, tensors: Tensors, backend: str, **options: Any) -> list[Tensor]:
        if needs_grad(*tensors):
            return list(_Function.apply((self, self._below_autograd, backend, options, options), *tensors))
        return self._below_autograd(tensors, backend, options)

    def _kernel_gradients(
        self,
        grad: Tensor,
        extras: Tensors,
        needs: Sequence[bool],
        tensors: Sequence[Any],
        backend: str,
        options: Options,
    ) -> Iterator[Tensor]:
        if not on_current_device(grad):
            with torch.cuda.device_of(grad):
                return self._kernel_gradients(grad, extras, needs, tensors, backend, options)
        if not self._has_failed(backend):
            try:
                grads = backends.kernels_of(backend, self.name).backward(grad, extras, needs, *tensors, **options)
                return itertools.compress(grads, needs)
            except backends.KernelError as error:
                backends.give_up(backend, self.name, error)
        # Inside a registered operator autograd is switched off, and the tensors may have lost their history.
        with torch.no_grad(), _torch.with_autograd():
            leaves = [t.detach().requires_grad_() if need else t for t, need in zip(tensors, needs, strict=True)]
            return iter(self._reference_gradients(grad, needs, leaves, options))

    def _backward(
        self, grad: Tensor, extras: Tensors, needs: Sequence[bool], tensors: Tensors, backend: str, **options: Any
    ) -> list[Tensor]:
        """The gradients asked for, each laid out as the fake promises and in memory of its own."""
        results, seen = [], {grad.untyped_storage().data_ptr()}
        args = grad, extras, needs, tensors, backend
        for actual, like in zip(self._kernel_gradients(*args, options), self._backward_fake(*args), strict=True):
            storage = actual.untyped_storage().data_ptr()
            fits = (actual.dtype, actual.stride(), actual.storage_offset()) == (like.dtype, like.stride(), 0)
            results.append(actual if fits and storage not in seen else like.copy_(actual))
            seen.add(storage)
        return results

    def _backward_fake(
        self, grad: Tensor, extras: Tensors, needs: Sequence[bool], tensors: Sequence[Any], backend: str, **options: Any
    ) -> list[Tensor]:
        return [torch.empty_like(t) for t, need in zip(tensors, needs, strict=True) if need]

    def _reference_gradients(
        self, grad: Tensor, needs: Sequence[bool], tensors: Sequence[Any], options: Options
    ) -> Sequence[Tensor]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views keep the partial derivatives apart when one tensor is passed twice, or computed from another.
            # `view_as` would give a single channels-last image strides that torch's BatchNorm misreads on the CPU.
            inputs = [t[...] if need else t for t, need in zip(tensors, needs, strict=True)]
            result = self.reference(*inputs, **options)[0]
            wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
            return torch.autograd.grad(result, wanted, grad, create_graph=create_graph, materialize_grads=True)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Operation, Callable[..., list[Tensor]], str, Options, Options], *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        """`call` ends with the options for the backward pass, and those for `run`."""
        operation, run, backend, options, given = call
        result, *extras = run(tensors, backend, given)
        ctx.call = operation, backend, options, list(map(Tensor.stride, extras))
        ctx.save_for_backward(*tensors, *extras)
        ctx.mark_non_differentiable(*extras)
        ctx.set_materialize_grads(False)
        return result, *extras

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        operation, backend, options, strides = ctx.call
        needs, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        tensors, extras = saved[: len(needs)], saved[len(needs) :]
        if list(map(Tensor.stride, extras)) != strides:  # a saved-tensor hook need keep only the values
            extras = [x.new_empty_strided(x.shape, own).copy_(x) for x, own in zip(extras, strides, strict=True)]
        if torch.is_grad_enabled() or is_transformed() or _torch.is_batched_gradient(grad):
            grads = operation._reference_gradients(grad, needs, tensors, options)
        elif _observed((grad, *tensors)):
            operation._tell_flop_counters()
            grads = operation.backward_op(grad, extras, needs, tensors, backend, **options)
        elif _torch.is_profiling():
            with _torch.profiler_range(f"steelblocks::{operation.name}_backward", [grad]):
                grads = operation._kernel_gradients(grad, extras, needs, tensors, backend, options)
        else:
            grads = operation._kernel_gradients(grad, extras, needs, tensors, backend, options)
        remaining = iter(grads)
        return None, *[next(remaining) if need else None for need in needs]


# What `_Function.apply` ends in, once it has ruled out the transforms that never get this far.
_apply = super(torch.autograd.Function, _Function).apply
