"""Where batches are made, decided from given times."""

import pytest
import torch

import gbpipes as gb
from gbpipes.engine import pace
from gbpipes.engine.pace import Pace, Times
from gbpipes.engine.step import BatchTimes
from gbpipes.kernels.cpu import gather

CASES = {  # (wall, CPU) ms of loading and of the loop's body on 2 cores; whether on the caller, and sharing cores
    "nothing in the loop": ((10, 10), (0.01, 0.01), False, False),
    "cheap batches": ((0.3, 0.3), (5, 5), True, False),
    "training on a GPU": ((10, 10), (20, 30), False, False),
    "a brief step on the CPU": ((15, 10), (30, 58), True, True),
    "a long step on the CPU": ((120, 80), (300, 590), False, True),
    "loading is the slower": ((25, 25), (10, 20), False, False),
    "loading waits for a disk": ((20, 2), (30, 58), False, False),
}


def reviewed(chosen, load, loop, period=None, pause=0):
    """The choice after 8 batches that came ``period`` ms apart, with a ``pause`` in their middle."""
    for i in range(8):
        chosen.loaded(Times(load[0] / 1000, load[1] / 1000))
        chosen.looped(Times(loop[0] / 1000, loop[1] / 1000), (i * (period or loop[0]) + pause * (i > 3)) / 1000)
    chosen.review()
    return chosen.on_caller, chosen.shares_cores


def places(on_threads, alone, count, pause=0):
    """Where batches of 2 ms are made after each review, given their period on threads and on the caller."""
    chosen, found = Pace(2, BatchTimes()), ""
    for _ in range(count):
        load, period = ((alone, alone), alone) if chosen.on_caller else ((2 * on_threads, 2), on_threads)
        found += "c" if reviewed(chosen, load, (0.01, 0.01), period, pause)[0] else "T"
    return found


@pytest.mark.parametrize("name", CASES)
def test_the_choice_follows_the_times_unless_the_user_made_it(name):
    load, loop, *wanted = CASES[name]
    assert list(reviewed(Pace(2, BatchTimes()), load, loop)) == wanted
    assert reviewed(Pace(2, None), load, loop) == (False, False)


def test_the_caller_takes_over_from_threads_that_are_slower_and_lets_them_try_again():
    assert places(2.2, 2, 12) == "cccccTcccccT"
    assert places(4.9, 2, 22) == "c" * 21 + "T"


def test_threads_that_are_faster_lose_at_most_one_review_to_a_trial():
    assert places(1.5, 2, 6) == "cTTTTT"
    assert places(1, 2, 6) == places(1, 2, 6, pause=5000) == "TTTTTT"
    assert places(20, 40, 6) == "TTTTTT"  # they wait for a disk


def test_cheap_batches_are_timed_now_and_then(monkeypatch):
    timed, loaded = [], Pace.loaded
    monkeypatch.setattr(Pace, "loaded", lambda own, times: timed.append(loaded(own, Times(1e-4, 1e-4))))
    loader = gb.DataLoader(gb.ItemSampler(gb.ItemSet(640, names="seeds"), 1).map(lambda batch: int(batch.seeds)))
    assert list(loader) == list(range(640))
    assert 64 < len(timed) < 128


def test_threads_return_when_the_loop_stops_training():
    chosen = Pace(2, BatchTimes())
    assert reviewed(chosen, (15, 10), (30, 58)) == reviewed(chosen, (8, 8), (18, 35)) == (True, True)
    assert reviewed(chosen, (8, 8), (1, 2)) == (False, False)


def test_batches_are_the_same_when_features_are_copied_on_torchs_threads(monkeypatch):
    def always_sharing(self):
        self.shares_cores = self._kept.cheap = True

    calls, run = [], gather.run_in_parallel
    monkeypatch.setattr(pace.Pace, "review", always_sharing)
    monkeypatch.setattr(gather, "run_in_parallel", lambda *arguments: calls.append(run(*arguments)))
    table, seeds = torch.randn(3000, 64), torch.randint(3000, (8 * 5000,))
    seeds[-1] = 3000
    pipe = gb.ItemSampler(gb.ItemSet(seeds, names="seeds"), 5000)
    batches = iter(gb.DataLoader(pipe.map(lambda batch: gb.TorchBasedFeature(table).read(batch.seeds))))
    assert all(torch.equal(next(batches), table[ids]) for ids in seeds.split(5000)[:-1]) and calls
    with pytest.raises(IndexError, match="3000 is out of range"):
        next(batches)
