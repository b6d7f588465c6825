"""The base classes of pipes. A stage checks and keeps its arguments, and turns them into a step for each pass."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from torch.utils.data import IterDataPipe

from gbpipes.core.errors import BadTypeError, BadValueError, describe
from gbpipes.core.keys import BatchContext, current_context
from gbpipes.engine.run import close
from gbpipes.engine.step import BatchStream, RunOptions, Step
from gbpipes.pipes import state as states
from gbpipes.pipes.chain import open_stream, sources_of, steps_of
from gbpipes.pipes.forms.generic import GenericForms
from gbpipes.pipes.forms.sampling import SamplingForms
from gbpipes.pipes.forms.shapes import ShapeForms
from gbpipes.pipes.lightning import Start, start_of_pass
from gbpipes.pipes.progress import EpochSetter, Progress, begin_pass, bookmark_of, loaded_state, set_epoch
from gbpipes.pipes.torch_loader import Epochs, datapipes_in, enter_worker
from gbpipes.steps.base import Warnings

_C = TypeVar("_C", bound=Callable[..., Any])
_DEAL_OUT = "Use a DistributedItemSampler or a DistributedPackedSampler, built in train_dataloader()."


@dataclasses.dataclass
class ForeignContext:
    """Lets a pipe run inside a user's ``__iter__`` or a torch datapipe.

    It gives that pipe the loader's options, and records each batch's context for the stages that follow.
    """

    options: RunOptions
    contexts: list[BatchContext] = dataclasses.field(default_factory=list)
    """The contexts of the batches that this *foreign* code has read since it last yielded."""
    streams: list[BatchStream] = dataclasses.field(default_factory=list)
    reserved: dict[Epochs, int] = dataclasses.field(default_factory=dict)
    """The epochs that were set aside when the pass began, since foreign code opens its pipes only when it is read."""

    def open(self, pipe: Pipe) -> Iterator[Any]:
        """Start a pass over ``pipe`` for the foreign code."""
        later = {epochs: epochs.upcoming for epochs in sources_of(pipe).values() if epochs in self.reserved}
        token = current_foreign.set(None)
        try:
            for epochs in later:
                epochs.upcoming = self.reserved.pop(epochs)
            self.streams.append(open_stream(pipe, self.options))
        finally:
            current_foreign.reset(token)
            for epochs, upcoming in later.items():
                epochs.upcoming = upcoming
        return self._batches(self.streams[-1])

    def _batches(self, stream: BatchStream) -> Iterator[Any]:
        """Hand batches to the foreign code, and their contexts to the pipe beyond it."""
        try:
            while True:
                token = current_foreign.set(None)  # pipes that a stage's own code iterates are no part of this pass
                try:
                    context, batch = next(stream)
                except StopIteration:
                    return
                finally:
                    current_foreign.reset(token)
                self.contexts.append(context)
                if current_foreign.get() is self:  # so the context variables are the foreign code's own
                    context.generator = None
                    current_context.set(context)
                yield batch
        finally:
            close(stream)


current_foreign: contextvars.ContextVar[ForeignContext | None] = contextvars.ContextVar("foreign", default=None)


def _unhook(cls: type) -> None:
    """Remove torch's wrapper of ``__iter__``, which rewrites exceptions and allows one iterator at a time."""
    hooked = cls.__dict__.get("__iter__")
    if hooked is not None and "__next__" not in cls.__dict__ and "reset" not in cls.__dict__:
        cls.__iter__ = getattr(hooked, "__wrapped__", hooked)  # type: ignore[attr-defined]


class _Sampler:
    """`Pipe.sampler`. Unlike a property, it lets a stage keep something of its own under that name."""

    def __get__(self, pipe: Pipe | None, cls: type) -> Any:
        return self if pipe is None else EpochSetter(pipe)


class Pipe(SamplingForms, ShapeForms, GenericForms, IterDataPipe):
    """The base of every source and stage: an iterable of batches, in which each pass is a new epoch.

    Iterating a pipe runs it on the calling thread. `DataLoader` runs it on several, with the same results.
    To add a stage, subclass `MiniBatchTransformer`, or this class with an ``__iter__`` of your own.

    Attributes:
        sampler: Has ``set_epoch(epoch)``, which chooses the epoch of the next pass, as on torch's loaders.
    """

    sampler: Any = _Sampler()
    batch_sampler: Any = None  # Lightning reads it from whatever has a sampler

    _changes_batches = True
    """If not, a state can be loaded whether or not the pipeline has this stage."""
    _options: ClassVar[tuple[str, ...]] = ()
    """The attributes of this class, beside its bases', that a state must agree with. Saved states hold these names."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _unhook(cls)

    def __iter__(self) -> Iterator[Any]:
        foreign = current_foreign.get()
        if foreign is not None:
            return foreign.open(self)
        shard = enter_worker(self)
        start = start_of_pass(self, lambda: states.share_of(self), _DEAL_OUT, loaded_state(self))
        if start is not None:
            set_epoch(self, start.epoch, keep_place=start.trained != 0)
        progress = begin_pass(self)
        stream = open_stream(self, RunOptions(cursor=progress.cursor or None, shard=shard))
        batches = _deliver(self, stream, progress, start)
        progress.skip_used_epochs(self)
        next(batches)  # so that it cleans up even if it is dropped unread
        return batches

    def state_dict(self) -> dict[str, Any]:
        """Where this pipe has got to, as a small dict of JSON data. Batches count once they are delivered.

        Inside a loop, or after leaving it early, that is the middle of an epoch. After the last batch it is the
        end of that epoch, so the resumed pass is empty. Once the loop has ended it is the start of the next.
        """
        return states.save(_checked_native(self))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on where the state was saved, with the seed and fixed sizes of that run.

        The number of workers and the device may differ. A state of another pipeline is refused.
        """
        states.load(_checked_native(self), state_dict)

    def _steps(self, options: RunOptions) -> list[Step]:
        """The steps of this pipe and those before it, for a pass with these options."""
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def _parents(self) -> list[Pipe]:
        parent = self.__dict__.get("datapipe")
        return [parent] if isinstance(parent, Pipe) else []

    def _describe(self) -> dict[str, Any]:
        """What a state must agree with. A user's own attributes may be counts, so they are left out."""
        names = [name for kind in reversed(type(self).__mro__) for name in vars(kind).get("_options", ())]
        options = {name: vars(self)[name] for name in names if name in vars(self)}
        return {"stage": type(self).__name__, **states.as_json(options)}

    def _save(self) -> dict[str, Any]:
        """What loading a state gives back to `_restore`, as JSON data."""
        return {}

    def _restore(self, saved: dict[str, Any]) -> None:
        """Take over what `_save` returned."""

    @property
    def _runs_user_code(self) -> bool:
        """Whether this stage calls code that is not the library's, which may have side effects and random draws."""
        return False

    @property
    def _needs_caller(self) -> bool:
        """Whether this stage must run on the consumer's thread, and only when it asks for a batch."""
        return False

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        if IterDataPipe.getstate_hook is not None:  # torch is walking the pipe, and would pickle all the data
            return {"datapipes": list(datapipes_in(self.__dict__.values()))}
        return {**self.__dict__, "_bookmark": bookmark_of(self).for_a_copy()}

    def __getattr__(self, name: str) -> Any:
        """Torch's functional forms, and those registered with torch, made to return a `Pipe`."""
        if name not in IterDataPipe.functions:
            return object.__getattribute__(self, name)  # raises, or repeats the error of a property
        return _chained(functools.partial(IterDataPipe.functions[name], self))


_unhook(Pipe)


class Stage(Pipe):
    """A pipe that turns each batch into one other, or drops it."""

    _drops_batches = False

    def __init__(self, datapipe: Iterable[Any]) -> None:
        self.datapipe = as_pipe(datapipe)
        self._warnings = Warnings()

    def _step(self, options: RunOptions) -> Step:
        """What this stage does to a batch. It is built for each pass, since users may assign to the stage."""
        raise NotImplementedError

    def _steps(self, options: RunOptions) -> list[Step]:
        return [*steps_of(self.datapipe, options), self._step(options)]

    def __len__(self) -> int:
        if self._drops_batches:
            raise TypeError(f"The number of batches is not known, because {type(self).__name__} may drop some.")
        return len(self.datapipe)  # type: ignore[arg-type]


def is_native(datapipe: Any) -> bool:
    """Whether ``datapipe`` is a `Pipe` without an ``__iter__`` of its own, and so is made of steps."""
    return isinstance(datapipe, Pipe) and type(datapipe).__iter__ is Pipe.__iter__


def as_pipe(datapipe: Any) -> Pipe:
    """``datapipe`` itself if it `is_native`, or else a wrapper of it."""
    if is_native(datapipe):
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


def _checked_native(pipe: Pipe) -> Pipe:
    if not is_native(pipe):
        raise BadTypeError(
            f"{type(pipe).__name__} has an __iter__ of its own, so it does not count its batches. "
            "Wrap it in DataLoader, and save and load that."
        )
    return pipe


def _deliver(pipe: Pipe, stream: BatchStream, progress: Progress, start: Start | None) -> Iterator[Any]:
    try:
        progress.is_open, progress.for_trainer = True, start is not None
        yield None
        if progress.is_taken_back:
            yield from pipe
            return
        pairs: Iterator[Any] = stream
        if start is not None:
            progress.reads_ahead, progress.cursor = start.reads_ahead(), progress.cursor or 0
            if start.trained is None or not progress.cursor:
                pairs = start.rest(stream, pipe)
        for context, batch in pairs:
            progress.advance(context.cursor)
            yield batch
        progress.ended = True
    finally:
        progress.close()
        close(stream)
