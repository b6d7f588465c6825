"""Replaying a training step as a CUDA graph."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _pytree as pytree

from gbpipes.core.errors import BadTypeError, BadValueError, describe, gb_warning
from gbpipes.core.trees import flatten, unflatten
from gbpipes.kernels import streams
from gbpipes.kernels.flat_buffer import Copies

_Step = TypeVar("_Step", bound=Callable[..., Any])

WARM_UP_CALLS = 3
_MOST_GRAPHS = 8  # each holds the memory of a whole step
_MOST_WARMING = 32
_SWITCHED = "_gbpipes_made_capturable"  # an optimiser's attribute: the numbers of those groups
_PLAIN_VALUES = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device, Optimizer)


def capture(step: _Step, *, optimizers: Optimizer | Iterable[Optimizer] = ()) -> _Step:
    """Make ``step`` replay as a CUDA graph, one for each shape of its arguments. On a CPU it is called plainly.

    Every call takes exactly one step: the first three with each shape run as usual, and serve as the warm-up.
    Results are copies without a gradient, which later calls leave alone.

    A replay repeats the step's work on the GPU, and none of its Python. So the step must not read values back
    (``.item()``, indexing by a mask), and whatever varies must be an argument or a tensor changed in place.
    That includes ``model.train()`` and ``model.eval()``, unless the model is an argument. Step learning-rate
    schedulers between calls. A step that calls a ``DistributedDataParallel`` model runs without a graph, and warns.

    Args:
        step: Takes batches, tensors and plain values, nested in dicts, lists and tuples.
        optimizers: Every optimiser that ``step`` steps. On a GPU they are made capturable, which their
            ``state_dict`` does not show, so it loads anywhere.

    >>> weight = torch.nn.Parameter(torch.ones(1))
    >>> optimizer = torch.optim.SGD([weight], lr=0.25)
    >>> def step(x):
    ...     optimizer.zero_grad()
    ...     loss = (weight * x).sum()
    ...     loss.backward()
    ...     optimizer.step()
    ...     return loss
    >>> step = capture(step, optimizers=[optimizer])
    >>> [float(step(torch.ones(1))) for _ in range(3)]
    [1.0, 0.75, 0.5]
    """
    if not callable(step):
        raise BadTypeError(f"capture needs a function that takes one step, but got {describe(step)}.")
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for optimizer in listed:
        if not isinstance(optimizer, Optimizer):
            raise BadTypeError(f"optimizers must be torch optimisers, but one is {describe(optimizer)}.")
    return cast(_Step, functools.update_wrapper(_CapturedStep(step, _Optimizers(listed)), step, updated=()))


class _Optimizers:
    """What a graph depends on in the optimisers, and the tensors from which it reads their learning rates.

    The tensors stand in ``param_groups`` only during a step. Schedulers and ``state_dict`` see plain numbers.
    """

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = optimizers
        self._rates: dict[int, torch.Tensor] = {}
        self._filled: dict[int, Any] = {}
        self.others: list[torch.Tensor] = []
        """Tensors of no listed optimiser whose gradients the step has been seen to change."""
        self.applied: set[int] = set()
        """The ``id`` of each gradient that an optimiser stepped with in the last call."""

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]

    def tensors(self) -> list[torch.Tensor]:
        """The parameters and the optimisers' state."""
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        return self.parameters + [
            value for state in states for value in state.values() if isinstance(value, torch.Tensor)
        ]

    def prepare(self, device: torch.device) -> None:
        """Make the optimisers capturable, which loading a state can undo, and copy learning rates to the GPU."""
        for optimizer in self.optimizers:
            vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True  # the warm-up is meant to run so
            for number, group in enumerate(optimizer.param_groups):
                if "capturable" not in group and type(optimizer) is not torch.optim.SGD:
                    raise BadTypeError(
                        f"{type(optimizer).__name__} has no capturable mode, so a CUDA graph cannot replay it. "
                        "Use an optimiser that has, such as Adam, or SGD, or call the step without capture."
                    )
                if not group.get("capturable", True):
                    group["capturable"] = True
                    _save_as_given(optimizer, number)
                    for parameter in group["params"]:
                        state = optimizer.state.get(parameter, {})
                        state.update({k: v.to(parameter.device) for k, v in state.items() if torch.is_tensor(v)})
        for i, group in enumerate(self.groups):
            if "capturable" in group:
                if i not in self._rates:
                    self._rates[i] = torch.empty((), dtype=torch.float32, device=device)
                if torch.is_tensor(group["lr"]) or group["lr"] != self._filled.get(i):
                    self._rates[i].fill_(group["lr"])
                    self._filled[i] = None if torch.is_tensor(group["lr"]) else group["lr"]

    def signature(self) -> list[Any]:
        """The settings that a CUDA graph has built in, such as momentum and SGD's rate. A change needs a new graph."""
        settings = [
            {key: value for key, value in group.items() if key != "params" and (key != "lr" or i not in self._rates)}
            for i, group in enumerate(self.groups)
        ]
        return [
            [{key: _setting(value) for key, value in group.items() if key != "initial_lr"} for group in settings],
            [(tensor.data_ptr(), tensor.requires_grad) for tensor in self.tensors()],
            [parameter.grad is None for parameter in (*self.parameters, *self.others)],
        ]

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """A context that uses the learning-rate tensors, and refuses what a replay would silently leave out."""
        groups = self.groups
        given = [group["lr"] for group in groups]
        used = [self._rates.get(i, rate) for i, rate in enumerate(given)]
        versions = [streams.version(rate) for rate in used]
        for group, rate in zip(groups, used):
            group["lr"] = rate
        self.applied.clear()
        hook = register_optimizer_step_pre_hook(self._before_step)
        try:
            yield
            kept = [
                group["lr"] is rate and streams.version(rate) == v for group, rate, v in zip(groups, used, versions)
            ]
        finally:
            hook.remove()
            for group, rate in zip(groups, given):
                group["lr"] = rate
        if not all(kept):
            self._filled.clear()
            raise BadValueError(
                "The captured step sets a learning rate, which a replay would not do. "
                "Call scheduler.step() after the step, not inside it."
            )

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self.optimizers:
            raise BadValueError(
                f"The captured step uses a {type(optimizer).__name__} that capture was not given. "
                "Pass it as capture(step, optimizers=[optimizer])."
            )
        self.applied |= {id(parameter.grad) for group in optimizer.param_groups for parameter in group["params"]}


def _save_as_given(optimizer: Optimizer, group: int) -> None:
    """Keep a group's capturable mode out of ``state_dict``, since no optimiser on a CPU can step in it."""
    if _SWITCHED not in vars(optimizer):
        optimizer.register_state_dict_post_hook(_switch_back)
    vars(optimizer).setdefault(_SWITCHED, set()).add(group)


def _switch_back(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for number in vars(optimizer)[_SWITCHED]:
        group = saved["param_groups"][number]
        group["capturable"] = False
        for parameter in () if group.get("fused") else group["params"]:
            state = saved["state"].get(parameter, {})
            if "step" in state:  # ``state`` is the optimiser's own dict
                saved["state"][parameter] = {**state, "step": state["step"].cpu()}


@dataclasses.dataclass
class _Warming:
    signature: Any
    calls: int = 0


class _OnHost(torch.Tensor):
    """Stands in for an argument on the host while recording. A replay would go on using its first values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise BadValueError(
            "The captured step uses a tensor argument that is on the host, which a replay could not read again. "
            "Move it to the GPU before the call."
        )


class _Graph:
    """One recording of the step, with the tensors that it reads and writes."""

    signature: Any

    def __init__(self, run: Callable[[list[Any]], Any], leaves: list[Any], held: _Optimizers, stream: Any) -> None:
        self._copied = [i for i, leaf in enumerate(leaves) if streams.is_on_gpu(leaf) and not leaf.requires_grad]
        self._inputs = Copies([leaves[i] for i in self._copied])
        copies = dict(zip(self._copied, self._inputs.tensors))
        own = [copies[i] if i in copies else _stand_in(leaf) for i, leaf in enumerate(leaves)]
        self._alive = [tensor.detach() for tensor in held.tensors()]  # so that their addresses stay theirs
        known = {id(parameter): parameter for parameter in (*held.parameters, *held.others)}
        before = [(parameter, parameter.grad) for parameter in (known | _trainable()).values()]
        versions = {id(tensor): streams.version(tensor) for tensor in (*copies.values(), *(grad for _, grad in before))}

        def written(tensor: Any) -> bool:
            return streams.version(tensor) != versions[id(tensor)]

        torch.clear_autocast_cache()  # a cast weight from outside the graph would never be renewed
        try:
            self._replay, self._outputs = streams.record(lambda: _detached(run(own)), stream)
            used = [(p, grad) for p, grad in before if p.grad is not grad or written(grad) or id(p) in known]
            self._gradients = [(p, p.grad) for p, grad in used if p.grad is not grad or written(grad)]
            self._incoming = [
                (p, grad) for p, grad in used if grad is not None and (written(grad) or id(grad) in held.applied)
            ]
        except torch.cuda.OutOfMemoryError:
            raise
        except streams.ReadBackError as error:
            raise RuntimeError(
                f"The step could not be recorded as a CUDA graph: {error}. It must not read values back from the "
                "GPU or make shapes that depend on them, as .item(), .cpu() and indexing by a mask do."
            ) from error
        except RuntimeError as error:
            raise RuntimeError(
                f"The step could not be recorded as a CUDA graph: {error}\nA graph can hold only work that the GPU "
                "does without the host waiting for it. Move the rest out of the step, or call it without capture."
            ) from error
        finally:
            torch.clear_autocast_cache()
            for parameter, gradient in before:
                if parameter.grad is not gradient:
                    parameter.grad = gradient
        held.others += [parameter for parameter, _ in used if id(parameter) not in known]
        self._written = [(i, own[i]) for i in self._copied if written(own[i])]

    def __call__(self, leaves: list[Any]) -> Any:
        with torch.no_grad():
            self._inputs.fill([leaves[i] for i in self._copied])
            for parameter, gradient in self._incoming:
                if parameter.grad is not gradient and parameter.grad is not None:
                    gradient.copy_(parameter.grad)
            self._replay()
            for i, own in self._written:
                leaves[i].copy_(own)
        for parameter, outgoing in self._gradients:
            parameter.grad = outgoing
        return _copies(self._outputs)


class _CapturedStep:
    def __init__(self, step: Callable[..., Any], optimizers: _Optimizers) -> None:
        self._step, self._optimizers = step, optimizers
        self._graphs: list[_Graph] = []
        self._warming: list[_Warming] = []
        self._is_distributed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        tensors = (leaf for leaf in (*leaves, *self._optimizers.parameters) if torch.is_tensor(leaf))
        device = next((tensor.device for tensor in tensors if streams.is_gpu(tensor.device)), None)
        if device is None or self._is_distributed:
            return _copies(self._step(*args, **kwargs))

        def run(values: list[Any]) -> Any:
            args, kwargs = unflatten(values, structure)
            with self._optimizers.stepping():
                return self._step(*args, **kwargs)

        self._optimizers.prepare(device)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled()
        arguments = [[_argument(leaf) for leaf in leaves], modes, structure]
        signature = arguments, self._optimizers.signature()
        graph = _take(self._graphs, signature)
        if graph is None:
            warming, stream = _take(self._warming, signature) or _Warming(signature), streams.side(device, "step")
            if warming.calls < WARM_UP_CALLS:
                warming.calls += 1
                self._warming = [warming, *self._warming[: _MOST_WARMING - 1]]
                with self._noticing_ddp() if warming.calls == WARM_UP_CALLS else contextlib.nullcontext():
                    return _copies(_on_side_stream(lambda: run(leaves), stream, streams.current(device)))
            graph = _Graph(run, leaves, self._optimizers, stream)
            graph.signature = arguments, self._optimizers.signature()  # the recording may have added to ``others``
        self._graphs = [graph, *self._graphs[: _MOST_GRAPHS - 1]]
        return graph(leaves)

    @contextlib.contextmanager
    def _noticing_ddp(self) -> Iterator[None]:
        """Give up graphs if a ``DistributedDataParallel`` model is called. Only one built for that can be recorded."""
        called: list[None] = []
        objects = gc.get_objects() if torch.distributed.is_available() and torch.distributed.is_initialized() else ()
        with contextlib.ExitStack() as hooks:
            for model in [value for value in objects if issubclass(type(value), DistributedDataParallel)]:
                hooks.enter_context(model.register_forward_pre_hook(lambda *_: called.append(None)))
            del objects
            yield
        if called:
            self._is_distributed, self._graphs = True, []
            gb_warning(
                "The captured step calls a DistributedDataParallel model, so it runs without a CUDA graph. For graphs, "
                "leave the model unwrapped, capture the backward pass and the optimiser's step as two functions, and "
                "all-reduce the gradients between them."
            )


def _stand_in(leaf: Any) -> Any:
    """What a recording gets for an argument that is not copied on the GPU."""
    if not torch.is_tensor(leaf) or leaf.requires_grad:
        return leaf
    if not leaf.ndim:
        return leaf.clone()
    return torch.Tensor._make_wrapper_subclass(_OnHost, leaf.shape, dtype=leaf.dtype)


def _trainable() -> dict[int, torch.Tensor]:
    """Every tensor on a GPU that can get a gradient, by ``id``. Torch cannot list those that a step reaches."""
    tensors = (value for value in gc.get_objects() if type(value) is torch.nn.Parameter or type(value) is torch.Tensor)
    return {id(t): t for t in tensors if t.requires_grad and t.is_leaf and streams.is_gpu(t.device)}


def _on_side_stream(work: Callable[[], Any], stream: Any, caller: Any) -> Any:
    """Run a warm-up on the stream that will be recorded, since libraries set up their workspaces by stream."""
    stream.wait_stream(caller)
    try:
        with streams.on(stream):
            return work()
    finally:
        caller.wait_stream(stream)


def _take(entries: list[Any], signature: Any) -> Any:
    """Remove and return the entry with this signature, if there is one. Signatures have no hash."""
    return next((entries.pop(i) for i, entry in enumerate(entries) if entry.signature == signature), None)


def _argument(leaf: Any) -> Any:
    """What must stay the same about an argument for a graph to serve again."""
    if isinstance(leaf, torch.Tensor):
        if leaf.requires_grad and not leaf.is_leaf:
            raise BadValueError("A gradient cannot flow out of a captured step. Compute that argument inside it.")
        if leaf.requires_grad:  # used where it is
            return leaf.data_ptr(), leaf.shape, leaf.dtype, leaf.grad is None
        by_value = leaf.ndim == 0 and not streams.is_gpu(leaf.device)  # torch passes these to kernels as numbers
        return leaf.shape, leaf.dtype, leaf.device, leaf.item() if by_value else None
    if isinstance(leaf, torch.nn.Module):
        return leaf, [module.training for module in leaf.modules()]
    if not isinstance(leaf, _PLAIN_VALUES):
        raise BadTypeError(
            f"A captured step takes batches, tensors, modules and plain values, but got {describe(leaf)}, whose "
            "contents a replay could not renew. Pass its tensors instead."
        )
    return type(leaf), leaf


def _setting(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_setting(item) for item in value]
    if torch.is_tensor(value):
        return value.data_ptr() if streams.is_gpu(value.device) else value.tolist()
    return value


def _detached(outputs: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)


def _copies(outputs: Any) -> Any:
    if isinstance(outputs, torch.Tensor):  # the usual result, for which torch's tree functions are slow
        return outputs.detach().clone()
    return pytree.tree_map_only(torch.Tensor, _copies, outputs)
