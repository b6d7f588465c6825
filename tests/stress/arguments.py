"""Calls every public function with one argument at a time replaced by nonsense.

The call may succeed, since nonsense for one parameter is sense for another. If it fails, the error should be one that
the library wrote. To list the others:

    python -m tests.stress.arguments [NAME ...]
"""

import contextlib
import dis
import enum
import functools
import inspect
import io
import itertools
import os
import pkgutil
import signal
import sys
import tempfile
import warnings

import pydantic
import torch

import gbpipes as gb
from gbpipes import internal, pyg, testing
from tests.compat import public_api
from tests.stress.valid_arguments import INSTANCES, METHODS, VALID, VALID_FOR

NONSENSE = {
    "None": lambda: None,
    "a string": lambda: "nonsense",
    "-7": lambda: -7,
    "2**62": lambda: 2**62,
    "2**70": lambda: 2**70,
    "NaN": lambda: float("nan"),
    "an object": object,
    "a list of None": lambda: [None, None],
    "a dict": lambda: {"x": 1},
    "a float cube": lambda: torch.full((2, 3, 2), 0.5),
    "wild IDs": lambda: torch.tensor([2**40, -7]),
}

_PATIENCE = 60  # enough to compile any kernel

NOT_CALLED = {
    "BuiltinDataset": "would download whatever it is given",
    **dict.fromkeys(["ShardedFeature", "ShardedGraph"], "needs a process group: see IN_A_JOB"),
    **dict.fromkeys(["disk.update", "DiskBasedFeature.update", "sparse.update", "SparseFeature.update"], "only raises"),
    "gb_warning": "is warnings.warn",
    "gb_warning_format": "is warnings.formatwarning",
    "functional_datapipe": "changes every pipe",
    "batch_generator": "has no arguments",
    "layer.to_pyg_hetero": "is called on a typed layer",
    "replace_graphbolt": "has no arguments",
    **dict.fromkeys(["GPUCache", "GPUFeatureCache", "GPUCachedFeature", "gpu_cached_feature"], "needs a GPU"),
    "from_ogb": "takes another library's dataset",
    "LegacyDataset": "takes another library's dataset",
    **dict.fromkeys(["Feature", "SubgraphSampler.sampling_stages"], "is for subclasses to define"),
    **dict.fromkeys(["NeighborSampler.sample_subgraphs", "SubgraphSampler.sample_subgraphs"], "is a subclass's hook"),
    **{
        f"Pipe.{form}": "hands its arguments to a public class"
        for form in """buffer copy_to corrupt_features fetch_feature pack pad_to_fixed_size sample_layer_neighbor
        sample_neighbor sample_per_layer sample_random_walk sample_random_walk_neighbor sample_uniform_negative
        temporal_sample_layer_neighbor temporal_sample_neighbor transform""".split()  # noqa: SIM905
    },
}

IN_A_JOB = {  # tests/collective calls these
    "ShardedFeature": lambda: gb.ShardedFeature,
    "ShardedFeature.split": lambda: gb.ShardedFeature.split,
    "ShardedGraph.split": lambda: gb.ShardedGraph.split,
    "sharded.NeighborSampler": lambda: gb.NeighborSampler,
    "sharded.UniformNegativeSampler": lambda: gb.UniformNegativeSampler,
}

PASSED_ON = {  # to torch, whose own error says what is wrong
    **dict.fromkeys([("pipe.map", "input_col"), ("pipe.filter", "input_col")], (TypeError, ValueError)),
    ("pipe.map", "output_col"): ValueError,
    ("masked_cross_entropy", "target"): IndexError,
    ("testing.TrainingStepper", "options"): TypeError,
}


def _is_record(value):
    """Tuples, enums, exceptions and results hold what they are given, and pydantic checks its own models."""
    results = gb.OnDiskTask, gb.PaddingStats, gb.EdgeList, gb.NodeTable, gb.NodeNames
    return inspect.isclass(value) and issubclass(value, (tuple, enum.Enum, Exception, pydantic.BaseModel, *results))


@contextlib.contextmanager
def _in_a_new_folder():
    previous = os.getcwd()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(previous)


@_in_a_new_folder()
def public_callables():
    """By name, a function that returns the callable, bound to a new instance if it is a method."""
    found = {}
    exported = {name: getattr(gb, name) for name in gb.__all__}
    for prefix, module in (("nn", gb.nn), ("pyg", pyg), ("testing", testing)):
        own = [name for name in module.__all__ if getattr(module, name) is not exported.get(name)]
        exported |= {f"{prefix}.{name}": getattr(module, name) for name in own}
    exported["internal.read_edges"] = internal.read_edges
    for name, value in exported.items():
        if not callable(value) or name in NOT_CALLED or _is_record(value):
            continue
        if value is not gb.GraphSet:  # users build one by its class methods
            found[name] = lambda value=value: value
        for method, member in vars(value).items() if inspect.isclass(value) else ():
            if isinstance(member, (classmethod, staticmethod)) and method[0] != "_":
                found[f"{name}.{method}"] = functools.partial(getattr, value, method)
    for owner, make in INSTANCES.items():
        if owner in ("pyg.loader", "pyg.sampler") and "NeighborLoader" not in pyg.__all__:
            continue  # PyG is not installed
        kind = type(make())
        for method in METHODS.get(owner) or dir(kind):
            is_public = (method[0] != "_" or method == "__call__") and f"{owner}.{method}" not in NOT_CALLED
            member = inspect.getattr_static(kind, method)
            if is_public and inspect.isfunction(member) and public_api.is_ours(member):
                found[f"{owner}.{method}"] = lambda make=make, method=method: getattr(make(), method)
    return {name: found[name] for name in sorted(found) if _parameters(found[name]())}


@_in_a_new_folder()
def never_called(callables):
    """The public signatures with arguments that are not among ``callables``, and that `NOT_CALLED` does not excuse."""

    def function_of(value):
        return getattr(value, "__func__", value)

    called, missed = {function_of(find()) for find in (*callables.values(), *IN_A_JOB.values())}, []
    for line in public_api.lines():
        path, bracket, _ = line.partition("(")
        name = path.removeprefix("gbpipes.")
        if bracket and " " not in path and not {name, name.partition(".")[0]} & NOT_CALLED.keys():
            value = pkgutil.resolve_name(path)
            takes_any = [p for p in _parameters(value) if p.name != "self"]
            if takes_any and not _is_record(value) and value is not gb.GraphSet and function_of(value) not in called:
                missed.append(name)
    return missed


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


_ITERATED = gb.Pipe, torch.utils.data.DataLoader, torch.utils.data.Sampler, gb.PackedBatchGenerator


def _call(name, find, changes):
    function = find()
    arguments = VALID_FOR.get(name, dict)()
    arguments |= {
        p.name: VALID[p.name]() for p in _parameters(function) if p.default is p.empty and p.name not in arguments
    }
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        result = function(**{key: value for key, value in (arguments | changes).items() if key != "_keep"})
        if isinstance(result, _ITERATED) and name not in ("Waiter", "FutureWaiter"):  # those want futures
            with contextlib.suppress(NotImplementedError):  # a base class
                list(itertools.islice(result, 2))


@contextlib.contextmanager
def _interrupting_a_hang():
    def interrupt(*_):
        raise TimeoutError(f"still running after {_PATIENCE} s of CPU")

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PATIENCE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _is_deliberate(error):
    """Whether the library's own ``raise`` statement made it, or the system refused a path."""
    frame = error.__traceback__
    while frame.tb_next:
        frame = frame.tb_next
    raised = dis.opname[frame.tb_frame.f_code.co_code[frame.tb_lasti]] == "RAISE_VARARGS"
    ours = frame.tb_frame.f_globals.get("__name__", "").startswith("gbpipes") and str(error)
    return bool(raised and ours) or isinstance(error, FileNotFoundError)


def findings(name, find):
    """The nonsense that ``name`` answers with someone else's error. It writes to the current folder."""
    _call(name, find, {})
    found = {}
    for parameter in _parameters(find()):
        for label, make in NONSENSE.items():
            if parameter.name == "shared_memory_name" and isinstance(make(), str):
                continue  # a valid name, and not this process's own
            if label == "2**62" and (
                parameter.name == "num_steps" or (name, parameter.name) == ("hot_nodes", "num_batches")
            ):
                continue  # valid, and takes as long as was asked for
            try:
                with _interrupting_a_hang():
                    _call(name, find, {parameter.name: make()})
            except Exception as error:
                if not _is_deliberate(error) and not isinstance(error, PASSED_ON.get((name, parameter.name), ())):
                    found[parameter.name, label] = f"{type(error).__name__}: {error}".split("\n")[0][:90]
    return found


def main():
    with _in_a_new_folder():
        for name, find in public_callables().items():
            if sys.argv[1:] and name not in sys.argv:
                continue
            try:
                found = findings(name, find)
            except Exception as error:
                print(f"{name}: the valid call failed with {error!r}", flush=True)
                continue
            for parameter, group in itertools.groupby(sorted(found), lambda key: key[0]):
                labels = [label for _, label in group]
                print(f"{name}({parameter}={' | '.join(labels)}) {found[parameter, labels[0]]}", flush=True)


if __name__ == "__main__":
    main()
