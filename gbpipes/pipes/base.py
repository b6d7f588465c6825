"""The base classes of pipes."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from torch.utils.data import IterDataPipe

from gbpipes.core.errors import BadTypeError, BadValueError, describe, gb_warning
from gbpipes.core.keys import BatchContext, current_context
from gbpipes.engine.run import BatchStream, RunOptions, Runs, close, run_stages
from gbpipes.features.base import is_built_in
from gbpipes.pipes import state as states
from gbpipes.pipes.forms.flow import FlowForms
from gbpipes.pipes.forms.sampling import SamplingForms
from gbpipes.pipes.forms.shapes import ShapeForms
from gbpipes.pipes.torch_loader import Epochs, datapipes_in, enter_worker

_C = TypeVar("_C", bound=Callable[..., Any])


@dataclasses.dataclass
class Bridge:
    """Carries a pass up through code that only knows ``iter`` and ``next``, and tickets down through it."""

    run: RunOptions
    tickets: list[BatchContext] = dataclasses.field(default_factory=list)
    """Those of the batches that went into the foreign code since it last yielded."""
    flows: list[BatchStream] = dataclasses.field(default_factory=list)
    reserved: dict[Epochs, int] = dataclasses.field(default_factory=dict)
    """The epochs that were set aside when the pass began, since foreign code opens its pipes only when it is read."""

    def open(self, pipe: Pipe) -> Iterator[Any]:
        """Start a pass over ``pipe`` for the foreign code."""
        later = {epochs: epochs.upcoming for epochs in pipe._epoch_counts() if epochs in self.reserved}
        token = current_bridge.set(None)
        try:
            for epochs in later:
                epochs.upcoming = self.reserved.pop(epochs)
            self.flows.append(pipe._flow(self.run))
        finally:
            current_bridge.reset(token)
            for epochs, upcoming in later.items():
                epochs.upcoming = upcoming
        return _cross(self.flows[-1], self)


current_bridge: contextvars.ContextVar[Bridge | None] = contextvars.ContextVar("bridge", default=None)


def _unhook(cls: type) -> None:
    """Remove torch's wrapper of ``__iter__``, which rewrites exceptions and allows one iterator at a time."""
    hooked = cls.__dict__.get("__iter__")
    if hooked is not None and "__next__" not in cls.__dict__ and "reset" not in cls.__dict__:
        cls.__iter__ = getattr(hooked, "__wrapped__", hooked)  # type: ignore[attr-defined]


class Pipe(SamplingForms, ShapeForms, FlowForms, IterDataPipe):
    """The base of every source and stage: an iterable of batches, in which each pass is a new epoch.

    Iterating a pipe runs it on the calling thread. `DataLoader` runs it on several, with the same results.
    To add a stage, subclass `MiniBatchTransformer`, or this class with an ``__iter__`` of your own.
    """

    _changes_batches = True
    """If not, a state can be loaded whether or not the pipeline has this stage."""
    _handles_shard = False
    """Whether `_emit` heeds the shard and buffering. If not, its output is sharded."""
    _options: ClassVar[tuple[str, ...]] = ()
    """The attributes of this class, beside its bases', that a state must agree with. Saved states hold these names."""
    _progress: states.Progress | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _unhook(cls)

    def __iter__(self) -> Iterator[Any]:
        bridge = current_bridge.get()
        if bridge is not None:
            return bridge.open(self)
        shard = enter_worker(self)
        progress = states.begin(self)
        batches = _deliver(self, self._flow(RunOptions(cursor=progress.cursor, shard=shard)), progress)
        states.skip_used_epochs(self, progress)
        next(batches)  # so that it cleans up even if it is dropped unread
        return batches

    def state_dict(self) -> dict[str, Any]:
        """Where this pipe has got to, as a small dict of JSON data. Batches count once they are delivered.

        Inside a loop, or after leaving it early, that is the middle of an epoch. After the last batch it is the
        end of that epoch, so the resumed pass is empty. Once the loop has ended it is the start of the next.
        """
        return states.save(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on where the state was saved, with the seed and fixed sizes of that run.

        The number of workers and the device may differ. A state of another pipeline is refused.
        """
        states.load(self, state_dict)

    def _flow(self, run: RunOptions) -> Generator[tuple[BatchContext, Any], None, None]:
        """Start a pass. The epoch is taken now, and nothing is read until the first batch is asked for."""
        source, stages = self._plan()
        for stage in stages:
            stage._prepare(run)
        for i in reversed(range(len(stages))):
            if run.edge_ids:
                stages[i] = stages[i]._keeping_edge_ids()
            elif stages[i]._reads_edge_ids:
                run = dataclasses.replace(run, edge_ids=True)
        if source._handles_shard:
            flow = source._emit(run)
        else:
            flow = source._emit(dataclasses.replace(run, shard=None, buffered=False))
            flow = flow if run.shard is None else _share(flow, *run.shard)
        if run.workers and source._stays_on_caller:  # how far a pool reads ahead would differ between ranks
            run = dataclasses.replace(run, workers=0)
        return run_stages(flow, stages, run)

    def _plan(self) -> tuple[Pipe, list[Stage]]:
        """The nearest pipe upstream that does not work batch by batch, and the stages since."""
        return self, []

    def _emit(self, run: RunOptions) -> BatchStream:
        """Start a pass over a source, or over a stage that regroups batches."""
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def _upstream(self) -> Iterator[Pipe]:
        """This pipe and all that lead to it, nearest first."""
        yield self
        for parent in self._parents()[:1]:
            yield from parent._upstream()

    def _parents(self) -> list[Pipe]:
        parent = self.__dict__.get("datapipe")
        return [parent] if isinstance(parent, Pipe) else []

    def _parts(self) -> list[Pipe]:
        """`_upstream`, with every branch of a pipe that joins several."""
        return list({id(p): p for p in [self, *(p for parent in self._parents() for p in parent._parts())]}.values())

    def _epoch_counts(self) -> list[Epochs]:
        return [vars(part)["_epochs"] for part in self._parts() if part._is_source]

    def _describe(self) -> dict[str, Any]:
        """What a state must agree with. A user's own attributes may be counts, so they are left out."""
        return {"stage": type(self).__name__, **states.options_of(self)}

    def _save(self) -> dict[str, Any]:
        """What loading a state gives back to `_restore`, as JSON data."""
        return {}

    def _restore(self, saved: dict[str, Any]) -> None:
        """Take over what `_save` returned."""

    @property
    def _is_source(self) -> bool:
        return "_epochs" in self.__dict__

    @property
    def _stays_on_caller(self) -> bool:
        """Whether some stage must run on the consumer's thread, and only when it asks for a batch."""
        return any(isinstance(part, Stage) and part._runs is Runs.ON_CALLER for part in self._parts())

    @property
    def _iterates_as_ours(self) -> bool:
        return type(self).__iter__ is Pipe.__iter__

    @property
    def _is_users(self) -> bool:
        """Whether this runs code that is not the library's, which may have side effects and random draws."""
        return not is_built_in(self)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        if IterDataPipe.getstate_hook is not None:  # torch is walking the pipe, and would pickle all the data
            return {"datapipes": list(datapipes_in(self.__dict__.values()))}
        loaded = self._progress is not None and not self._progress.begun
        return {**self.__dict__, "_progress": self._progress if loaded else None}

    def __getattr__(self, name: str) -> Any:
        """Torch's functional forms, and those registered with torch, made to return a `Pipe`."""
        if name not in IterDataPipe.functions:
            return object.__getattribute__(self, name)  # raises, or repeats the error of a property
        return _chained(functools.partial(IterDataPipe.functions[name], self))


_unhook(Pipe)


class Stage(Pipe):
    """A pipe that turns each batch into one other, or drops it, knowing only the batch and its ticket."""

    _drops_batches = False
    _reads_edge_ids = False

    def __init__(self, datapipe: Iterable[Any]) -> None:
        self.datapipe = as_pipe(datapipe)

    def _apply(self, batch: Any, context: BatchContext) -> Any:
        """The result for one batch, or ``DROP``. It leaves ``batch`` as it was."""
        raise NotImplementedError

    def _prepare(self, run: RunOptions) -> None:
        """Get ready for a pass, on the consumer's thread."""

    def _keeping_edge_ids(self) -> Stage:
        """This stage, for a pass in which a later one reads edge IDs."""
        return self

    def _warn_once(self, context: BatchContext, message: str) -> None:
        """Issue a warning when this batch is delivered, unless the stage has done so before."""
        warned = vars(self).setdefault("_warned", set())

        def warn() -> None:
            if message not in warned:
                warned.add(message)
                gb_warning(message)

        if message not in warned and not context.calibrating:
            context.on_delivery.append(warn)

    @property
    def _runs(self) -> Runs:
        return Runs.IN_ORDER if self._is_users else Runs.ANYWHERE

    def _plan(self) -> tuple[Pipe, list[Stage]]:
        source, stages = self.datapipe._plan()
        return source, [*stages, self]

    def __len__(self) -> int:
        if self._drops_batches:
            raise TypeError(f"The number of batches is not known, because {type(self).__name__} may drop some.")
        return len(self.datapipe)  # type: ignore[arg-type]


def as_pipe(datapipe: Iterable[Any]) -> Pipe:
    """``datapipe`` itself if it is one of ours and iterates as ours do, or else a wrapper of it."""
    if isinstance(datapipe, Pipe) and datapipe._iterates_as_ours:
        return datapipe
    from gbpipes.pipes.foreign import ForeignPipe

    return ForeignPipe(datapipe)


def functional_datapipe(name: str) -> Callable[[_C], _C]:
    """Make a stage class, whose first argument is the upstream pipe, a method ``name`` of every `Pipe`.

    Torch's own registry is left alone.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise BadTypeError(f"functional_datapipe takes the method's name, but got {describe(name)}.")

    def register(stage: _C) -> _C:
        identity = stage.__module__, stage.__qualname__  # running a notebook's cell again is no clash
        if hasattr(Pipe, name) and getattr(getattr(Pipe, name), "_stage", None) != identity:
            raise BadValueError(f"Pipes already have a method {name!r}. Choose another name.")
        method = _chained(stage)
        method.__name__, method.__doc__, method._stage = name, stage.__doc__, identity  # type: ignore[attr-defined]
        setattr(Pipe, name, method)
        return stage

    return register


def _chained(build: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        def keep_forms(result: Any) -> Any:
            return as_pipe(result) if isinstance(result, IterDataPipe) and not isinstance(result, Pipe) else result

        result = build(*args, **kwargs)
        return [*map(keep_forms, result)] if isinstance(result, list) else keep_forms(result)

    return method


def _deliver(pipe: Pipe, flow: BatchStream, progress: states.Progress) -> Iterator[Any]:
    try:
        progress.is_open = True
        yield None
        for context, batch in flow:
            states.advance(pipe, progress, context.cursor)
            yield batch
        progress.ended = True
    finally:
        states.end(pipe, progress)
        close(flow)


def _cross(flow: BatchStream, bridge: Bridge) -> Iterator[Any]:
    """Hand batches to foreign code, and their tickets to the pipe beyond it."""
    try:
        while True:
            token = current_bridge.set(None)  # pipes that a stage's own code iterates are no part of this pass
            try:
                context, batch = next(flow)
            except StopIteration:
                return
            finally:
                current_bridge.reset(token)
            bridge.tickets.append(context)
            if current_bridge.get() is bridge:  # so this context is the foreign code's own
                context.generator = None
                current_context.set(context)
            yield batch
    finally:
        close(flow)


def _share(flow: BatchStream, worker: int, workers: int) -> BatchStream:
    try:
        yield from (pair for pair in flow if pair[0].position % workers == worker)
    finally:
        close(flow)
