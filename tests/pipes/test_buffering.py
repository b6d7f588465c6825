import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gbpipes as gb
from tests.pipes.loading import our_threads


def logged(log, count=8):
    return gb.pipe(range(count)).map(lambda number: log.append(number) or number)


@pytest.mark.parametrize("size", [1, 3, 20])
def test_a_buffer_runs_exactly_so_far_ahead(size):
    log = []
    assert [(number, len(log)) for number in gb.Bufferer(logged(log), size)] == [
        (number, min(number + 1 + size, 8)) for number in range(8)
    ]


def test_prefetch_works_ahead_on_another_thread_within_its_bound():
    log, threads, ahead = [], set(), threading.Event()

    def note(number):
        threads.add(threading.current_thread())
        if number == 3:
            ahead.set()
        return number

    iterator = iter(logged(log, 100).map(note).prefetch(3))
    assert next(iterator) == 0 and ahead.wait(60)
    iterator.close()
    assert log == [0, 1, 2, 3] and threading.current_thread() not in threads and not our_threads()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("form", ["buffer", "prefetch"])
def test_an_error_comes_after_the_items_before_it(form, workers):
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(gb.DataLoader(getattr(gb.pipe([3, 2, 0, 1]).map(lambda n: 6 // n), form)(3), workers))
    assert found == [2, 3] and not our_threads()


def test_waiters_wait_in_order():
    waited = []

    class Handle(int):
        def wait(self):
            waited.append(self)

    assert list(gb.DataLoader(gb.pipe(range(6)).map(Handle).buffer(2).wait(), 3)) == waited == list(range(6))
    with ThreadPoolExecutor(2) as threads:
        futures = gb.pipe(range(4)).map(lambda number: threads.submit(pow, number, 2))
        assert list(futures.buffer().wait_future()) == list(gb.FutureWaiter(futures)) == [0, 1, 4, 9]


def test_a_huge_buffer_costs_a_short_pipe_nothing():
    assert list(gb.pipe(range(1000)).prefetch(2**62).buffer(2**62)) == list(range(1000))


def test_markers_do_nothing():
    assert list(gb.EndMarker(gb.FeatureFetcherStartMarker("abc"))) == list("abc")


def test_bad_input_is_refused():
    for form in ("buffer", "prefetch"):
        with pytest.raises(ValueError, match="buffer_size"):
            getattr(gb.pipe([1]), form)(0)
    with pytest.raises(TypeError, match=r"Waiter needs items with a wait\(\)"):
        list(gb.Waiter([1]))
