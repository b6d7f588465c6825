"""Padded batches as the inputs and outputs of exported programs."""

import io

import pytest
import torch
from torch.utils import _pytree as pytree

import gbpipes as gb
from tests.padding.pipelines import pipeline
from tests.support import assert_same

pytestmark = pytest.mark.skipif(not hasattr(pytree, "GetAttrKey"), reason="needs torch 2.3")


class Sums(torch.nn.Module):
    def forward(self, batch):
        tensors = [leaf for leaf in pytree.tree_leaves(batch) if leaf is not None]
        return torch.stack([tensor.float().nan_to_num().sum() for tensor in tensors]), batch


class Flatten(torch.nn.Module):
    def forward(self, batch):
        return batch.to_flat()


def padded(typing, task="nodes", dialect="final"):
    world, build = pipeline(typing, task, dialect)
    return list(world.fetched(build()).pad_to_fixed_size(pad_values={"w": float("nan"), "x": -1}))


def small_graphs(typed):
    edges, x = torch.tensor([[0, 0, 1], [1, 0, 0]]), torch.arange(5.0)[:, None]
    arrays = [[2, 1, 2], [1, 1, 1], edges]
    if typed:
        arrays = [{key: part} for key, part in zip(["a", "a:r:a", "a:r:a"], arrays)]
    names = "num_nodes", "num_edges", "edge_index"
    graphs = gb.GraphSet.from_arrays(**dict(zip(names, arrays)), node_attributes={"x": {"a": x} if typed else x})
    return list(gb.ItemSampler(graphs, 2).pad_to_fixed_size(gb.FixedSizeOptions(8, 8, 4)))


BATCHES = {
    "nodes": lambda: padded("untyped"),
    "typed nodes": lambda: padded("typed"),
    "links": lambda: padded("untyped", "negatives before"),
    "old typed links": lambda: padded("typed", "negatives before", "old"),
    "flat": lambda: [batch.to_flat() for batch in padded("untyped")],
    "typed flat": lambda: [batch.to_flat() for batch in padded("typed")],
    "graphs": lambda: small_graphs(False),
    "typed graphs": lambda: small_graphs(True),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_saved_program_serves_the_other_batches(kind):
    first, *_, last = BATCHES[kind]()
    program, file = torch.export.export(Sums(), (first,)), io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for module in program.module(), torch.export.load(file).module():
        sums, batch = module(last)
        assert_same(sums, Sums()(last)[0])
        assert_same(pytree.tree_leaves(batch), pytree.tree_leaves(last))
        assert repr(pytree.tree_structure(batch)) == repr(pytree.tree_structure(last))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("typing", ["untyped", "typed"])
def test_an_exported_program_can_make_the_flat_form(typing, strict):
    first, *_, last = padded(typing)
    assert_same(torch.export.export(Flatten(), (first,), strict=strict).module()(last), last.to_flat())


def test_a_newer_structure_is_refused():
    text = pytree.treespec_dumps(pytree.tree_structure(gb.MiniBatch(seeds=torch.arange(2))))
    with pytest.raises(ValueError, match="Upgrade gbpipes"):
        pytree.treespec_loads(text.replace('version\\": 1', 'version\\": 2'))
