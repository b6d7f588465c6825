"""Raising glibc's limits, seen through a stand-in for the C library."""

import os
from unittest import mock

import pytest

from gbpipes.kernels.cpu import buffers, heap

MIB = 1 << 20


@pytest.fixture
def libc(monkeypatch):
    library = mock.Mock()
    for name, value in {"_limit": 32 * MIB, "_raised": False, "ctypes": mock.Mock(CDLL=lambda _: library)}.items():
        monkeypatch.setattr(heap, name, value)
    monkeypatch.setattr(heap.platform, "libc_ver", lambda: ("glibc", "2.36"))
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_"))]:
        monkeypatch.delenv(name)
    return library


def test_the_limit_rises_only_for_larger_blocks_and_has_a_ceiling(libc):
    for size in (32, 50, 90, 4000, 8000):
        heap.reuse_blocks_of(size * MIB)
    assert [call.args[1] // MIB for call in libc.mallopt.call_args_list] == [100, 300, 512, 1536]
    buffers.release_idle()
    libc.malloc_trim.assert_called_with(0)


def test_a_users_own_tuning_is_left_alone(libc, monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000")
    heap.reuse_blocks_of(100 * MIB)
    buffers.release_idle()
    assert not libc.mock_calls
