"""A kernel's cache can be in any state."""

import errno

import numba
import numpy as np
import pytest

from gbpipes.kernels.cpu import code_cache
from gbpipes.kernels.cpu.jit import kernel

pytestmark = pytest.mark.skipif(numba.config.DISABLE_JIT, reason="nothing is compiled")
ARRAYS = np.array([3, 4], np.int32), np.array([0.5, 1.0])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def compilations():
    """How many of two signatures a new process would compile. Both must give the right sums."""

    @kernel
    def total(values):
        return values[0] + values[1]

    assert [total(values) for values in ARRAYS] == [7, 1.5]
    return sum(total.stats.cache_misses.values())


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-9], lambda _: b"garbage" * 99, flipped])
def test_a_damaged_file_is_written_again(folder, suffix, damage):
    assert compilations() == 2
    for path in folder.rglob(f"*.{suffix}"):
        path.write_bytes(damage(path.read_bytes()))
    assert (compilations(), compilations()) == (2, 0)


def test_two_writers_that_choose_one_name_load_no_wrong_code(folder, monkeypatch):
    with monkeypatch.context() as patch:  # the second writer replaces the first one's data, but not its index entry
        patch.setattr(code_cache._CheckedFiles, "_load_index", lambda _: {})
        saved = []
        original = code_cache._CheckedFiles._save_index
        patch.setattr(
            code_cache._CheckedFiles, "_save_index", lambda *args: saved or (saved.append(1), original(*args))
        )
        compilations()
    assert (compilations(), compilations()) == (2, 0)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EDQUOT])
def test_a_cache_that_cannot_be_written_is_done_without(folder, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "refused")

    monkeypatch.setattr(code_cache._CheckedFiles, "_open_for_write", refuse)
    assert (compilations(), compilations()) == (2, 2)


def test_a_folder_in_place_of_a_file_is_passed_over(folder):
    compilations()
    for path in list(folder.rglob("*.nb?")):
        path.unlink()
        path.mkdir()
    assert compilations() == 2
