"""Forking while another thread compiles a kernel."""

import os
import signal
import threading

import pytest
from numba.core.compiler_lock import global_compiler_lock

from gbpipes.kernels.cpu.jit import helper


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_compilation_can_compile():
    compiling, forked = threading.Event(), threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            compiling.set()
            forked.wait(0.5)  # runs out if the fork waits for us, as it should

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    compiling.wait()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            helper(lambda number: number + 1).compile("(int64,)")
            os._exit(0)
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
