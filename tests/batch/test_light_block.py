"""Light blocks beside DGL's own."""

import copy
import gc
import pickle
import sys
import weakref
from collections.abc import Mapping

import pytest
import torch

import gbpipes as gb
from gbpipes.batch.light_block import Block
from tests.support import small_graph, small_typed_graph

QUESTIONS = """
    ntypes srctypes dsttypes etypes canonical_etypes idtype device is_block is_homogeneous is_unibipartite srcdata
    dstdata edata num_nodes() num_src_nodes() number_of_src_nodes() num_dst_nodes() number_of_dst_nodes() num_edges()
    number_of_edges() num_nodes("u") num_src_nodes("i") num_dst_nodes("u") num_dst_nodes("typo") num_edges("b")
    num_edges(("i","r","u")) to_canonical_etype("f") to_canonical_etype(None) in_degrees() in_degrees(1,"f")
    out_degrees() in_degrees([1,0],"r") in_degrees(etype="r") out_degrees(0,"b") edges() edges("eid")
    edges("all","srcdst") edges(etype="r") edges["r"].data srcnodes() dstnodes() dstnodes("u") srcnodes["u"].data
    dstdata["_ID"] local_var().srcdata["_ID"] to("cpu").edata["_ID"]
""".split()  # noqa: SIM905


def sample(typed, padded=False):
    seeds = gb.ItemSet(torch.tensor([1, 0]), names="seeds")
    pipe = gb.ItemSampler(gb.HeteroItemSet({"u": seeds}) if typed else seeds, 2, seed=0)
    pipe = pipe.sample_neighbor(small_typed_graph() if typed else small_graph(), [-1, -1])
    return next(iter(pipe.pad_to_fixed_size() if padded else pipe))


def light_blocks(batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "dgl", None)
        return batch.blocks


def described(value):
    if isinstance(value, Mapping):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [*map(described, value)]
    return (value.tolist(), value.dtype) if isinstance(value, torch.Tensor) else value


def answers(block, refusals):
    found = {}
    for question in QUESTIONS:
        try:
            found[question] = described(eval(f"block.{question}", {"block": block}))
        except refusals:
            found[question] = "refused"
    return found


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("typed", [False, True])
def test_answers_are_dgls(typed, padded):
    dgl = pytest.importorskip("dgl")
    batch = sample(typed, padded)
    for ours, theirs in zip(light_blocks(batch), batch.compute_blocks(), strict=True):
        assert type(ours) is Block and isinstance(theirs, dgl.DGLGraph)
        for own, other in [(ours, theirs), *((ours[etype], theirs[etype]) for etype in theirs.etypes)]:
            assert answers(own, LookupError) == answers(other, (dgl.DGLError, KeyError))


def test_a_relation_has_an_untyped_layer():
    block = light_blocks(sample(True, padded=True))[0]
    typed = block.layer
    for etype in ("b", "u:b:i", ("u", "b", "i")):
        layer = block[etype].layer
        assert layer.sampled_csc is typed.sampled_csc["u:b:i"] and layer.edges_mask is typed.edges_mask["u:b:i"]
        assert layer.original_row_node_ids is typed.original_row_node_ids["u"]
        assert layer.original_column_node_ids is typed.original_column_node_ids["i"]
        assert layer.original_edge_ids is typed.original_edge_ids["u:b:i"]


def test_data_is_checked_shared_and_scoped():
    block = light_blocks(sample(True))[1]
    h = torch.ones(block.num_dst_nodes("u"))
    with block.local_scope():
        block["r"].dstdata["h"] = h
        assert block.dstdata["h"] == {"u": h}
        assert block.dstdata.pop("h") and not block.dstdata
        block.dstdata["h"] = {"u": h}
    block.local_var().dstnodes["u"].data["h"] = h
    assert "h" not in block.dstdata
    with pytest.raises(TypeError, match="dict by destination node type"):
        block.dstdata["h"] = h
    with pytest.raises(ValueError, match="2 rows"):
        block.dstdata["h"] = {"u": torch.ones(9)}
    with pytest.raises(AttributeError, match="'update_all': that needs DGL"):
        block.update_all(None, None)


def test_moving_and_copying_leave_the_original():
    batch = sample(False)
    block = light_blocks(batch)[0]
    assert block.to("cpu") is block is light_blocks(batch)[0]
    moved = block.to("meta")
    assert moved.layer.sampled_csc.indices.is_meta and moved.srcdata["_ID"].is_meta and moved.device.type == "meta"
    batch.to("meta")
    for own in (block, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert own.device.type == "cpu" and own.srcdata["_ID"].tolist() == [1, 0, 4, 3, 2]


def test_a_block_makes_no_cycle_that_would_keep_its_batch():
    batch = sample(True)
    block = weakref.ref(light_blocks(batch)[0])
    block().edges(etype="f")
    gc.disable()
    try:
        del batch
        assert block() is None
    finally:
        gc.enable()
