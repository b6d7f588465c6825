"""A seed gives the batches that it gave in the release, and the release's states resume."""

from functools import cache

import pytest

import gbpipes as gb
from tests.compat.pinned_digests import stored
from tests.compat.pinned_pipes import CORRECTED, PIPES, digests, epoch, run

pytestmark = pytest.mark.filterwarnings("ignore::gbpipes.GBWarning")

BATCHES, STATES = stored("batches"), stored("states")
RESUMABLE = [name for name, state in STATES.items() if state]
REPLANNED = "packed_one_length-graphs"
unbroken = cache(run)


def restricted(value, like):
    """``value`` without the keys that ``like`` lacks, at any depth."""
    if isinstance(value, dict) and isinstance(like, dict):
        return {key: restricted(part, like[key]) for key, part in value.items() if key in like}
    if isinstance(value, list) and isinstance(like, list) and len(value) == len(like):
        return [restricted(*pair) for pair in zip(value, like)]
    return value


def test_every_case_is_pinned_and_every_pin_has_its_case():
    assert PIPES.keys() == BATCHES.keys() == STATES.keys() >= CORRECTED.keys()


@pytest.mark.parametrize("name", PIPES)
def test_batches(name):
    assert digests(unbroken(name)) == BATCHES[name]


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_state_keeps_every_stored_key(name):
    assert restricted(unbroken(name)["state"], STATES[name]) == STATES[name]


@pytest.mark.parametrize("name", [name for name in RESUMABLE if name != REPLANNED])
def test_a_stored_state_resumes_on_threads(name):
    loader = gb.DataLoader(PIPES[name]()[-1], num_workers=2)
    loader.load_state_dict(STATES[name])
    assert epoch(loader) == unbroken(name)["epochs"][1][1:]


def test_a_stored_state_finishes_a_longer_packed_epoch_as_it_was_planned():
    sampler = PIPES[REPLANNED]()[-1]
    sampler.load_state_dict(STATES[REPLANNED])
    assert [pack.graph_ids[pack.graphs_mask].tolist() for pack in sampler] == [
        *([29, 2, 1], [4, 36], [25, 27], [37, 16, 39], [11, 21, 9], [24, 13, 30], [26, 15], [18, 14, 22]),
        *([8, 33, 34], [28, 5], [12, 35, 10], [31, 0], [7], [6, 38], [19, 20, 23], [3]),
    ]
