"""Training two copies of a model side by side."""

from __future__ import annotations

import copy
import numbers
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from gbpipes.core.errors import BadTypeError, BadValueError, check_device, check_flag, check_int, describe

_Named = dict[str, torch.Tensor]
"""Tensors by the words that name them in a message, in the order in which a fault would reach them."""


class TrainingStepper:
    """Trains a *reference* and a *candidate* copy of a model side by side, and names the first thing that differs.

    The reference runs eagerly on the CPU. The candidate is compiled, captured, on another device or given other
    batches, as you choose. After each step the outputs, the loss, every gradient, every parameter and every buffer
    are compared, in that order, and a difference raises ``AssertionError``.

    A batch is a tuple of the model's arguments, or else its one argument. Both copies start each step from the same
    random state, but dropout still draws differently on another shape or device, so turn it off for those checks.

    Args:
        model: Returns ``(output, loss)``. The output is a tensor, or dicts and tuples of them. The model itself is
            left as it is.
        lr, optimizer: Each copy gets ``optimizer(parameters, lr=lr)``.
        options: Arguments of ``torch.compile``. ``fullgraph=True`` and ``dynamic=False`` unless you say otherwise.
        rtol, atol: As for ``torch.testing.assert_close``: give both, or neither for its defaults by dtype.
        enable_fp_exception: Fail on an infinity or NaN, also if both copies have it.
        equal_nan: Accept a NaN that both copies have in the same place.
        compile: Pass the candidate through ``torch.compile``.
        capture: Pass the candidate's whole step through `gbpipes.capture`.
        device: The candidate's. Its batches are copied there.

    Attributes:
        reference, candidate: The two copies.
        steps: How many steps each has taken.

    >>> class Model(torch.nn.Linear):
    ...     def forward(self, x):
    ...         output = super().forward(x)
    ...         return output, output.mean()  # wrong: counts the padding rows
    >>> x = torch.full((3, 2), 9.0)
    >>> TrainingStepper(Model(2, 1), compile=False).run(5, x, torch.cat([x, torch.zeros(3, 2)]))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: Step 1: the loss differs between the candidate and the reference...
    """

    def __init__(
        self,
        model: torch.nn.Module,
        lr: float = 0.001,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
        options: Mapping[str, Any] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        enable_fp_exception: bool = True,
        equal_nan: bool = False,
        *,
        compile: bool = True,
        capture: bool = False,
        device: torch.device | str = "cpu",
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise BadTypeError(f"model must be a torch.nn.Module, but is {describe(model)}.")
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise BadValueError("The model has lazy parameters, which each copy would draw anew. Call it once first.")
        if not callable(optimizer):
            raise BadTypeError(f"optimizer must be a class such as torch.optim.SGD, but is {describe(optimizer)}.")
        for name, number in {
            "lr": lr,
            "rtol": 0 if rtol is None else rtol,
            "atol": 0 if atol is None else atol,
        }.items():
            if not (isinstance(number, numbers.Real) and float(number) >= 0):
                raise BadValueError(f"{name} must be a number of at least 0, but is {describe(number)}.")
        if (rtol is None) != (atol is None):
            raise BadValueError(f"Give both rtol and atol or neither, but they are {rtol} and {atol}.")
        if options is not None and not (check_flag("compile", compile) and isinstance(options, Mapping)):
            raise BadValueError(f"options must be a dict for torch.compile, with compile=True, but is {options!r}.")
        self._rtol, self._atol = rtol, atol
        self._finite = check_flag("enable_fp_exception", enable_fp_exception)
        self._equal_nan = check_flag("equal_nan", equal_nan)
        self._copies = _Copy(model, "cpu", optimizer, lr), _Copy(model, device, optimizer, lr)
        self.reference, self.candidate = (side.model for side in self._copies)
        if check_flag("compile", compile):
            self._copies[1].compile(options or {})
        if check_flag("capture", capture):
            self._copies[1].capture()
        self.steps = 0
        self._compare("Before training", *(side.state() for side in self._copies))

    def step(self, batch: Any, candidate_batch: Any = None) -> float:
        """Train both copies for one step, compare them, and return the loss.

        With a ``candidate_batch``, such as the padded form of ``batch``, the outputs are compared only in the leading
        rows that both have.
        """
        self.steps += 1
        results = self._on_both(lambda side, arguments: side.train(*arguments), batch, candidate_batch)
        when = f"Step {self.steps}"
        self._compare_outputs(when, results[0][0], results[1][0], candidate_batch is not None)
        self._compare(when, *({**found, **side.state()} for (_, found), side in zip(results, self._copies)))
        return float(results[0][1]["the loss"])

    def run(self, num_steps: int, batch: Any, candidate_batch: Any = None) -> list[float]:
        """Repeat `step` on the same batches, and return the losses."""
        return [self.step(batch, candidate_batch) for _ in range(check_int("num_steps", num_steps, 1))]

    def run_inference(self, batch: Any, candidate_batch: Any = None) -> None:
        """Compare the outputs of one pass in evaluation mode, in which the model may return the output alone."""
        expected, actual = self._on_both(_Copy.infer, batch, candidate_batch)
        self._compare_outputs("Inference", expected, actual, candidate_batch is not None)

    def benchmark(self, num_steps: int, batch: Any, candidate_batch: Any = None) -> dict[str, float]:
        """The seconds that each copy takes for ``num_steps`` steps, as ``reference_time`` and ``candidate_time``.

        Steps that compile or capture come first, and are not timed. Both copies train, and are not compared.
        """
        check_int("num_steps", num_steps, 1)
        warm_up = 5 if self._copies[1].captured else 1

        def timed(side: _Copy, arguments: tuple[Any, ...]) -> float:
            for count in (warm_up, num_steps):
                start = time.perf_counter()
                for _ in range(count):
                    _, found = side.train(*arguments)
                found["the loss"].item()  # waits for the device
            return time.perf_counter() - start

        self.steps += warm_up + num_steps
        return dict(zip(("reference_time", "candidate_time"), self._on_both(timed, batch, candidate_batch)))

    def _on_both(self, work: Callable[[_Copy, Any], Any], batch: Any, candidate_batch: Any) -> list[Any]:
        reference, candidate = self._copies
        with torch.random.fork_rng(devices=[]):
            expected = work(reference, reference.arguments(batch))
        return [expected, work(candidate, candidate.arguments(batch if candidate_batch is None else candidate_batch))]

    def _compare_outputs(self, when: str, expected: Any, actual: Any, leading: bool) -> None:
        wanted, found = dict(_named("the output", expected)), dict(_named("the output", actual))
        for name in wanted.keys() & found.keys() if leading else ():
            if wanted[name].ndim and found[name].ndim:
                rows = min(len(wanted[name]), len(found[name]))
                wanted[name], found[name] = wanted[name][:rows], found[name][:rows]
        self._compare(when, wanted, found)

    def _compare(self, when: str, expected: _Named, actual: _Named) -> None:
        for name, wanted in expected.items():
            if name not in actual:
                raise AssertionError(f"{when}: the candidate lacks {name}.")
            found = actual[name].cpu()
            for side, values in (("reference", wanted), ("candidate", found)) if self._finite else ():
                if (values.isinf() if self._equal_nan else ~values.isfinite()).any():
                    raise AssertionError(f"{when}: {name} is not finite in the {side}.")
            try:
                torch.testing.assert_close(found, wanted, rtol=self._rtol, atol=self._atol, equal_nan=self._equal_nan)
            except AssertionError as error:
                message = f"{when}: {name} differs between the candidate and the reference.\n{error}"
                raise AssertionError(message) from None


class _Copy:
    """A copy of the model, with its optimiser."""

    def __init__(self, model: torch.nn.Module, device: torch.device | str, optimizer: Any, lr: float) -> None:
        self.device = check_device(device)
        self.model = copy.deepcopy(model).to(self.device).train()
        self.optimizer = optimizer(self.model.parameters(), lr=lr)
        self.forward: Callable[..., Any] = _call
        self.train: Callable[..., tuple[Any, _Named]] = self._train
        self.captured = False

    def compile(self, options: Mapping[str, Any]) -> None:
        settings: dict[str, Any] = {"fullgraph": True, "dynamic": False, **options}
        if not settings.keys() & {"backend", "mode", "options"}:
            settings["options"] = {"fallback_random": True}  # Inductor then draws as eager torch does
        # Torch limits the compilations of one code object, so each stepper brings its own.
        self.forward = torch.compile(types.FunctionType(_call.__code__.replace(), globals()), **settings)

    def capture(self) -> None:
        from gbpipes.training.capture import capture

        self.train, self.captured = capture(self._train, optimizers=[self.optimizer]), True

    def arguments(self, batch: Any) -> tuple[Any, ...]:
        """The model's arguments, copied, since the model may write to them and ``to`` may work in place."""

        def own(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return leaf.detach().to(self.device, copy=True)
            return copy.deepcopy(leaf).to(self.device) if hasattr(leaf, "to") else leaf

        return pytree.tree_map(own, batch if isinstance(batch, tuple) else (batch,))

    def _train(self, *arguments: Any) -> tuple[Any, _Named]:
        self.optimizer.zero_grad()
        result = self.forward(self.model, arguments)
        if not _has_loss(result):
            raise BadTypeError(f"The model must return (output, loss) with a scalar loss, not {describe(result)}.")
        output, loss = result
        loss.backward()
        found = {"the loss": loss.detach()}
        for name, parameter in self.model.named_parameters():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense().clone()
            found[f"the gradient of {name}"] = gradient
        self.optimizer.step()
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, output), found

    def infer(self, arguments: tuple[Any, ...]) -> Any:
        self.model.eval()
        try:
            with torch.no_grad():
                return self.forward(self.model, arguments)
        finally:
            self.model.train()

    def state(self) -> _Named:
        parameters = {f"the parameter {name}": value.detach() for name, value in self.model.named_parameters()}
        return {**parameters, **{f"the buffer {name}": value for name, value in self.model.named_buffers()}}


def _call(model: torch.nn.Module, arguments: tuple[Any, ...]) -> Any:
    return model(*arguments)


def _has_loss(result: Any) -> bool:
    pair = isinstance(result, (tuple, list)) and len(result) == 2
    return pair and isinstance(result[1], torch.Tensor) and result[1].numel() == 1


def _named(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, (Mapping, tuple, list)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(f"{name}[{key!r}]", item)
    elif isinstance(value, torch.Tensor):
        yield name, value
    elif value is not None:
        raise BadTypeError(f"Only tensors can be compared, but {name} is {describe(value)}.")
