"""A simulated GPU, on which Triton's interpreter runs the kernels.

Its tensors are CPU tensors that say they are on ``cuda:0``. Work is done at once, but the simulator knows which
stream it was queued on, and raises where a GPU could go wrong:

- an operation mixes tensors of the GPU and the host;
- memory is used by two streams, or by a stream and the host, with no wait in between;
- the host waits for the GPU while a graph is being recorded, or where a test forbids it;
- a random draw outside a graph while one is being recorded, or after CUDA has rejected one, as in torch 2.11.

As in CUDA, each thread has a current device, at first 0. ``opened`` has the devices that got a context.

A graph is the list of operations that ran while it was recorded, with their tensors. Recording leaves no trace in
older memory, and a replay runs none of the caller's Python.

``counts`` holds what the GPU was asked for since it was last cleared. A graph's work counts at each replay.

==============  ====================================================================================================
kernels         Launches, Triton's and torch's. ``kernels`` on the simulator has them by name
uploads         Tensors copied from the host
downloads       Tensors copied to the host
copies          Tensors copied within the GPU, outside graphs
read_backs      Times that the host waited for a whole stream, as ``int(tensor)`` does
event_waits     Times that the host waited for an event
==============  ====================================================================================================
"""

import collections
import contextlib
import threading
import types

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from gbpipes.kernels import streams
from gbpipes.kernels.cuda import jit

GPU = torch.device("cuda", 0)
_HUGE = 1 << 28  # entries of a tensor that kernels only read
_READS_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal"}
# These arrive whole inside an operator, and in inference mode.
_COMPOSITES = {"to", "contiguous", "reshape", "item", "is_nonzero", "where.default", "repeat_interleave.self_int"}
_INDEXING = {"index", "index_put_", "index_put", "_index_put_impl_"}


_registered = {}  # the size of each range of host memory that was pinned in place, by its address


class Memory:
    """What is known of one storage."""

    def __init__(self):
        self.address, self._place, self.written, self.read, self.kept_for = 0, "host", {}, {}, set()

    @property
    def place(self):
        """As in torch, a storage is pinned if its first byte is."""
        ranges = _registered.copy().items() if self._place == "host" else ()
        return "pinned" if any(0 <= self.address - start < size for start, size in ranges) else self._place

    @place.setter
    def place(self, place):
        self._place = place


def memory(tensor):
    with torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        known = vars(storage).setdefault("simulated", Memory())
        with contextlib.suppress(RuntimeError):  # a wrapper subclass has no address
            known.address = storage.data_ptr()  # sharing a storage moves it
        return known


class Runtime:
    """Stands in for ``torch.cuda.cudart()``. As in CUDA, the next kernel reports a failure again."""

    def __init__(self):
        self.calls, self.refuses, self.last_error = [], False, 0

    def cudaHostRegister(self, address, size, flags):
        if self.refuses or any(-size < address - start < length for start, length in _registered.copy().items()):
            self.last_error = 712
            return self.last_error
        self.calls.append(("register", address))
        _registered[address] = size
        return 0

    def cudaHostUnregister(self, address):
        self.calls.append(("unregister", address))
        del _registered[address]
        return 0


def on_gpu(value):
    return isinstance(value, torch.Tensor) and memory(value).place == "gpu"


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def unobserved():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def raw(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Stream:
    """``clock`` says, for each stream, how much of its work is sure to come before this one's next."""

    def __init__(self, gpu):
        self.gpu, self.clock = gpu, {}

    @property
    def device(self):
        return self.gpu.card

    def learn(self, clock):
        self.clock = {s: max(self.clock.get(s, 0), clock.get(s, 0)) for s in {*self.clock, *clock}}

    def record_event(self):
        clock = dict(self.clock)

        def synchronize():
            self.gpu.counts["event_waits"] += 1
            self.gpu.host.learn(clock)

        return types.SimpleNamespace(clock=clock, synchronize=synchronize)

    def wait_event(self, event):
        self.learn(event.clock)

    def wait_stream(self, other):
        self.learn(other.clock)

    def use(self, read, written):
        self.learn(self.gpu.host.clock)
        self.clock[self] = self.clock.get(self, 0) + 1
        for known in map(memory, (*read, *written)):
            if known.place != "host":
                writing = any(known is memory(tensor) for tensor in written)
                for stream, tick in [*known.written.items(), *(known.read.items() if writing else ())]:
                    assert self.clock.get(stream, 0) >= tick, "memory is used with no wait for another stream"
                (known.written if writing else known.read)[self] = self.clock[self]


class Graph:
    def __init__(self, gpu):
        self.gpu, self.steps, self.read, self.written, self.saved = gpu, [], [], [], {}
        self.kernels, self.rejected = [], False

    def replay(self):
        with self.gpu.lock, unobserved():
            self.gpu.replays += 1
            self.gpu.launched(*self.kernels)
            self.gpu.current_stream().use(self.read, self.written)
            for step in self.steps:
                step()


class SimulatedGpu:
    """Stands in for ``torch.cuda``, and sees every operation."""

    def __init__(self, launch):
        self.host, self.default, self.lock = Stream(self), Stream(self), threading.RLock()
        self.local, self.launch, self.strict, self.replays = threading.local(), launch, False, 0
        self.counts, self.kernels = collections.Counter(), collections.Counter()
        self.runtime = Runtime()
        self.card, self.opened, self.free_bytes = GPU, set(), 80 << 30
        self.recording_threads, self.generator_is_recording = [], False

    def clear_counts(self):
        self.counts.clear()
        self.kernels.clear()

    def cudart(self):
        return self.runtime

    def synchronize(self, _=None):
        assert not self.is_current_stream_capturing(), "the device cannot be waited for during a recording"
        self.runtime.calls.append(("synchronize", None))
        for stream in [self.default, *(own for roles in streams._streams.values() for own in roles.values())]:
            self.host.learn(stream.clock)

    def is_current_stream_capturing(self):
        return getattr(self.local, "graph", None) is not None

    def launched(self, *names):
        error, self.runtime.last_error = self.runtime.last_error, 0
        if error:
            raise RuntimeError(f"CUDA error {error}")
        if graph := getattr(self.local, "graph", None):
            graph.kernels += names
        else:
            self.kernels.update(names)
            self.counts["kernels"] += len(names)

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def mem_get_info(self, _=None):
        return self.free_bytes, 80 << 30

    def current_device(self):
        return getattr(self.local, "index", None) or 0

    def set_device(self, index):
        self.local.index = index
        self.opened.add(index)

    @contextlib.contextmanager
    def device(self, device):
        """On the way out it opens no context."""
        with self.setting("index", self.current_device()):
            if device.index not in (None, self.current_device()):
                self.set_device(device.index)
            yield

    def Stream(self, _=None):
        return Stream(self)

    def current_stream(self, _=None):
        return getattr(self.local, "stream", None) or self.default

    def CUDAGraph(self):
        return Graph(self)

    @contextlib.contextmanager
    def stream(self, stream):
        """On the way out it selects the device of the stream before."""
        outer = self.current_device()
        self.set_device(stream.device.index)
        try:
            with self.setting("stream", stream):
                yield
        finally:
            self.set_device(outer)

    def set_sync_debug_mode(self, mode):
        self.strict = mode == "error"

    @contextlib.contextmanager
    def setting(self, name, value):
        outer = getattr(self.local, name, None)
        setattr(self.local, name, value)
        try:
            yield
        finally:
            setattr(self.local, name, outer)

    @contextlib.contextmanager
    def graph(self, graph, stream, capture_error_mode):
        self.wait("recording a graph")
        assert not torch.is_inference_mode_enabled(), "later graphs could not write to the random generator's tensors"
        self.recording_threads.append(threading.current_thread())
        self.generator_is_recording = True
        try:
            with self.setting("graph", graph), self.stream(stream):
                yield
        finally:
            with unobserved():
                for tensor, contents in graph.saved.values():
                    raw(tensor).copy_(contents)
            if graph.rejected:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            self.generator_is_recording = False

    def wait(self, cause):
        """The host waits for the current stream."""
        if graph := getattr(self.local, "graph", None):
            graph.rejected = True
        if self.strict or graph:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        self.counts["read_backs"] += 1
        self.host.learn(self.current_stream().clock)

    def queue(self, step, read, written, before):
        """Note an operation of the GPU. ``before`` has the contents of what it wrote to."""
        graph = getattr(self.local, "graph", None)
        if graph is None:
            return self.current_stream().use(read, written)
        graph.steps.append(step)
        graph.read += read
        graph.written += written
        for tensor, contents in before:
            graph.saved.setdefault(memory(tensor), (tensor, contents))
        return None

    def run_kernel(self, function, programs, *args, **constants):
        given = tensors(args)
        assert all(memory(tensor).place != "host" or not tensor.numel() for tensor in given)
        with self.lock, unobserved():
            before = [(tensor, raw(tensor).clone()) for tensor in given if tensor.numel() < _HUGE]

            def step():
                self.launch(function, programs, *args, **constants)

            step()
            self.launched(function.fn.__name__)
            changed = [(tensor, contents) for tensor, contents in before if not raw(tensor).equal(contents)]
            self.queue(step, given, [tensor for tensor, _ in changed], changed)

    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs, name, target = kwargs or {}, func.overloadpacket.__name__, getattr(self.local, "target", None)
        given = tensors(args, kwargs)
        named = {**dict(zip((a.name for a in func._schema.arguments), args)), **kwargs}
        written = tensors([named.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write])
        if func.namespace == "gbpipes" and any(map(on_gpu, given)):
            with Disguise(self), self.observer():
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        if (name in _COMPOSITES or func.__name__ in _COMPOSITES) and any(map(on_gpu, given)):
            with self.observer():
                return func.decompose(*args, **kwargs)
        if func.is_view or name == "unsafe_split_with_sizes" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if not any(map(on_gpu, given)) and (target != "gpu" or given):
            with self.lock:
                self.host.use(given, written)
            return func(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and self.generator_is_recording and not getattr(self.local, "graph", None):
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        with self.lock, unobserved():
            waits = self._check(name, args, named, given)
            before = [(t, raw(t).clone()) for t in written] if getattr(self.local, "graph", None) else []
            result = func(*args, **kwargs)
            new = [t for t in tensors(result) if all(memory(t) is not memory(old) for old in given)]
            for tensor in new:
                memory(tensor).place = "gpu"
                if "empty" in name:
                    raw(tensor).fill_(0x5A)

            def step():
                for old, fresh in zip(tensors(result), tensors(func(*args, **kwargs))):
                    if any(old is tensor for tensor in new) and "empty" not in name:
                        old.copy_(fresh)

            self._count(name, args)
            self.queue(step, given, written + new, before)
            if waits:
                self.wait(func)
            return result

    def _count(self, name, args):
        if name == "copy_" and not all(map(on_gpu, args[:2])):
            self.counts["uploads" if on_gpu(args[0]) else "downloads"] += 1
        elif "empty" not in name and name != "_local_scalar_dense":
            self.launched(*[name] * (2 if name == "cumsum" else 1))  # a scan first clears its scratch
            if name in ("copy_", "clone", "_foreach_copy_") and not getattr(self.local, "graph", None):
                self.counts["copies"] += len(tensors(args[0]))

    def _check(self, name, args, named, given):
        """Refuse an operation across devices, and say whether the host waits for this one."""
        if name == "copy_":
            places = {memory(tensor).place for tensor in args[:2]}
            return "host" in places or ("pinned" in places and not named.get("non_blocking"))
        indexes = tensors(args[1]) if name in _INDEXING else []
        strangers = [t for t in given if not on_gpu(t) and t.ndim and all(t is not index for index in indexes)]
        if strangers or (indexes and not on_gpu(args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}")
        unsized = name == "repeat_interleave" and named.get("output_size") is None
        return name in _READS_BACK or unsized or any(t.dtype == torch.bool or not on_gpu(t) for t in indexes)


class Disguise(TorchFunctionMode):
    """Turns ``device="cuda"`` into the simulated GPU, and has its tensors answer as a GPU's do."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if name == "__get__":
            answer = {"device": self.gpu.card, "is_cuda": True, "is_cpu": False}.get(func.__self__.__name__)
            return answer if answer is not None and on_gpu(first) else func(*args)
        if first is not None and hasattr(self, f"_{name}"):
            return getattr(self, f"_{name}")(*args, **kwargs)
        device, pinned = kwargs.get("device"), kwargs.pop("pin_memory", False)
        to_gpu = any(map(on_gpu, tensors(args))) if device is None else torch.device(device).type == "cuda"
        if device is not None and to_gpu:
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor"):
                return self._to(func(*args, **kwargs), GPU)
        with self.gpu.setting("target", "gpu" if to_gpu else None):
            result = func(*args, **kwargs)
        if pinned:
            memory(result).place = "pinned"
        return result

    def _to(self, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        if args and isinstance(args[0], torch.Tensor):
            args = (GPU if on_gpu(args[0]) else "cpu", args[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or (device.type == "cuda") == on_gpu(tensor):
            return tensor.to(dtype=dtype or tensor.dtype, copy=copy)
        with self.gpu.setting("target", "gpu" if device.type == "cuda" else None):
            moved = torch.empty(tensor.shape, dtype=dtype or tensor.dtype)
        return moved.copy_(tensor, non_blocking=non_blocking)

    def _cpu(self, tensor):
        return self._to(tensor, "cpu")

    def _cuda(self, tensor):
        return self._to(tensor, GPU)

    def _tolist(self, tensor):
        if on_gpu(tensor):
            tensor = self._cpu(tensor)
        self.gpu.host.use([tensor], [])
        return tensor.tolist()

    def _numpy(self, tensor):
        if on_gpu(tensor):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return tensor.numpy()

    def _is_pinned(self, tensor):
        return memory(tensor).place == "pinned"

    def _pin_memory(self, tensor):
        if self._is_pinned(tensor):
            return tensor
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
        memory(pinned).place = "pinned"
        return pinned


class _Torch:
    """Torch, with another ``cuda``."""

    def __init__(self, cuda):
        self.cuda = cuda

    def __getattr__(self, name):
        return getattr(torch, name)


@contextlib.contextmanager
def simulated(monkeypatch, launch):
    """Put a GPU under this thread and those that it starts. ``launch`` runs a kernel."""
    gpu, run = SimulatedGpu(launch), threading.Thread.run

    class Observer(TorchDispatchMode):  # a mode belongs to one thread
        def __torch_dispatch__(self, *args, **kwargs):
            return gpu.dispatch(*args, **kwargs)

    gpu.observer = Observer

    def run_with_gpu(thread):
        with Disguise(gpu), Observer():
            run(thread)

    monkeypatch.setattr(threading.Thread, "run", run_with_gpu)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: memory(tensor).kept_for.add(stream))
    monkeypatch.setattr(streams, "torch", _Torch(gpu))
    monkeypatch.setattr(streams, "_streams", {})
    monkeypatch.setattr(streams, "is_on_gpu", on_gpu)  # a dispatch mode sees no disguise
    monkeypatch.setattr(jit, "run", gpu.run_kernel)
    with Disguise(gpu), Observer():
        yield gpu
