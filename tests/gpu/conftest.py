"""Each test here runs on a real GPU (marked ``cuda``) and on a simulated one (marked ``triton``).

Triton reads ``TRITON_INTERPRET`` when it is imported. So the simulated tests exist only in a process that starts
with it set, and ``test_without_gpu.py`` starts one.
"""

import contextlib
import json
import os

import pytest
import torch

from tests.gpu.support import INTERPRETING

SIMULATED, REAL = (
    pytest.param(n, marks=getattr(pytest.mark, m)) for n, m in [("simulated", "triton"), ("real", "cuda")]
)


@pytest.fixture(scope="session")
def launches():
    """Every distinct launch, written to the file ``GBPIPES_LAUNCHES`` for ``compile_kernels.py``."""
    seen = set()
    yield seen
    if "GBPIPES_LAUNCHES" in os.environ:
        with open(os.environ["GBPIPES_LAUNCHES"], "w") as file:
            file.write("\n".join(sorted(seen)))


@pytest.fixture(params=[SIMULATED if INTERPRETING else REAL])
def cuda(request, monkeypatch, launches):
    """``torch.cuda``, or what stands in for it."""
    if request.param == "real":
        yield torch.cuda
        torch.cuda.set_sync_debug_mode("default")
        return
    with interpreted(monkeypatch, launches) as gpu:
        yield gpu


@contextlib.contextmanager
def interpreted(monkeypatch, launches):
    """The simulated GPU, on which Triton's interpreter runs the kernels."""
    from triton.runtime import interpreter

    from gbpipes.kernels.cuda import jit
    from tests.gpu.simulator import simulated

    run, patch_language, patched = jit.run, interpreter._patch_lang, set()

    def patch_once(function):  # the interpreter would do it for every call of a helper, which is most of its time
        if (is_tritons := function.__module__.startswith("triton")) not in patched:
            patched.add(is_tritons)
            return patch_language(function)
        return None

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)

    def launch(function, programs, size, *args, **constants):
        kinds = [str(a.dtype) if isinstance(a, torch.Tensor) else None if a is None else 1 for a in (size, *args)]
        launches.add(json.dumps([function.fn.__module__, function.fn.__name__, kinds, constants]))
        if constants["BLOCK"] == 1 and programs == size > 4 and not constants.get("HUBS"):  # a program takes ms here
            programs, constants = -(-size // 64), {**constants, "BLOCK": 64}
        patched.clear()
        run(function, programs, size, *args, **constants)

    with simulated(monkeypatch, launch) as gpu:
        yield gpu


@pytest.fixture
def simulator(cuda):
    """For tests that ask what only the simulated GPU knows."""
    if cuda is torch.cuda:
        pytest.skip("inspects the simulated GPU")
    return cuda
