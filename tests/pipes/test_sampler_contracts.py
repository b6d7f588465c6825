"""What holds for every pipeline, checked on each sampler and option."""

import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import gbpipes as gb
from tests.sampling.frequencies import source
from tests.support import assert_same, random_typed_graph

PATHS = [["u:b:i", "i:r:u"], ["i:r:u", "u:b:i"]]
KNOWN = {"u:b:i": torch.tensor([[0, 1], [2, 3]])}
PIPELINES = {
    "strict": lambda p, g: p.sample_uniform_negative(g, 2, strict=True, known_positives=KNOWN).sample_neighbor(g, [2]),
    "weighted": lambda p, g: p.sample_uniform_negative(g, 2, weights="degree", corrupt="both").sample_neighbor(g, [2]),
    "borrowed": lambda p, g: p.sample_neighbor(g, [2]).sample_uniform_negative(g, 2, corrupt="either"),
    "out-edges": lambda p, g: p.sample_layer_neighbor(g, [2, 2], direction="out").exclude_seed_edges(),
    "induced": lambda p, g: p.sample_neighbor(g, [0, 3], induced=True, disjoint=True, exclude_seed_edges=True),
    "walk neighbours": lambda p, g: p.sample_random_walk_neighbor(g, [2, 2], metapath=PATHS, stop_prob=0.5),
    "walks": lambda p, g: p.sample_random_walk(g, 4, 2, metapath=PATHS, stop_prob=0.1),
}


@pytest.fixture(params=PIPELINES)
def build(request):
    """Builds the pipe anew. Its first batch has one type, the last another, and the last is short."""
    pairs = torch.randint(80, (2, 11, 2), generator=torch.Generator().manual_seed(0))
    seeds = dict(zip("ui", pairs[:, :, 0])) if request.param == "walks" else dict(zip(["u:b:i", "u:f:u"], pairs))
    graph = random_typed_graph()
    return lambda seed=0: PIPELINES[request.param](source(seeds, seed=seed, batch_size=8), graph)


def test_batches_depend_on_the_seed_and_epoch_but_not_on_threads_or_pickling(build):
    pipe, state = build(), torch.get_rng_state()
    first, second = list(pipe), list(pipe)
    assert_same(list(gb.DataLoader(build(), num_workers=3)), first)
    assert_same(list(pickle.loads(pickle.dumps(build()))), first)
    assert torch.equal(torch.get_rng_state(), state)
    for other in (second, list(build(seed=1))):
        with pytest.raises(AssertionError):
            assert_same(other, first)


def test_a_resumed_pass_equals_an_unbroken_one(build):
    broken, resumed = gb.DataLoader(build()), gb.DataLoader(build())
    next(iter(broken))
    resumed.load_state_dict(broken.state_dict())
    assert_same(list(resumed), list(build())[1:])


def test_padding_gives_one_structure_and_loses_nothing(build):
    padded = list(build().pad_to_fixed_size())
    assert_same([batch.unpad() for batch in padded], list(build()))
    flat = [pytree.tree_flatten(batch) for batch in padded]
    layouts = [(structure, [(leaf.shape, leaf.dtype) for leaf in leaves]) for leaves, structure in flat]
    assert layouts[0] == layouts[1] == layouts[2]


@pytest.mark.parametrize("name", ["out-edges", "induced", "walk neighbours"])
def test_layers_convert_for_a_model(name):
    (batch,) = PIPELINES[name](source({"u:b:i": [[0, 1], [5, 7]]}), random_typed_graph())
    x = batch.input_nodes
    for layer in batch.sampled_subgraphs:
        (_, x), edge_index, sizes = layer.to_pyg(x)
        assert_same(x, {key: layer.original_column_node_ids[key] for key in x})
        assert all((edge_index[key] < torch.tensor(sizes[key])[:, None]).all() for key in sizes)
