"""``sampler.set_epoch``."""

import pytest

import gbpipes as gb


def build():
    return gb.DataLoader(gb.ItemSampler(gb.ItemSet(8, "seeds"), 2, shuffle=True, seed=0), 0)


def seeds(batches):
    return [batch.seeds.tolist() for batch in batches]


@pytest.fixture
def epochs():
    loader = build()
    return [seeds(loader) for _ in range(4)]


def test_later_passes_count_on_from_the_epoch(epochs):
    loader = build()
    loader.sampler.set_epoch(2)
    assert [seeds(loader), seeds(loader)] == epochs[2:]


def test_an_iterator_takes_the_epoch_only_until_it_is_read(epochs):
    loader = build()
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    first = next(batches)
    loader.sampler.set_epoch(1)
    assert [seeds([first, *batches]), seeds(loader)] == [epochs[2], epochs[1]]


@pytest.mark.parametrize("iterator_first", [False, True])
@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_only_the_saved_epoch_keeps_the_saved_place(epochs, epoch, iterator_first):
    saved, loader = build(), build()
    seeds(saved)
    next(iter(saved))
    loader.load_state_dict(saved.state_dict())
    batches = iter(loader) if iterator_first else loader
    loader.sampler.set_epoch(epoch)
    assert [seeds(batches), seeds(loader)] == [epochs[epoch][epoch == 1 :], epochs[epoch + 1]]


@pytest.mark.parametrize(("epoch", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_a_bad_epoch_is_refused(epoch, error):
    with pytest.raises(error, match="epoch must be"):
        build().sampler.set_epoch(epoch)
