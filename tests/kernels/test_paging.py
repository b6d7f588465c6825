"""Sampling a mapped graph asks for its pages ahead, which changes no batch."""

import itertools
import os

import pytest
import torch

import gbpipes as gb
from gbpipes.kernels.cpu import paging
from tests.support import assert_same, random_graph, random_typed_graph

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs madvise")


@pytest.fixture
def requested(monkeypatch):
    """The addresses of the rows that have been asked for. The kernels still run."""
    addresses, advise_rows, advise_ranges = set(), paging._advise_rows, paging._advise_ranges

    def rows(table, count, stride, width, ids, *rest):
        addresses.update(table + stride * row for row in ids.tolist())
        advise_rows(table, count, stride, width, ids, *rest)

    def ranges(table, stride, spans, *rest):
        addresses.update(table + stride * row for start, end in spans.T.tolist() for row in range(start, end))
        advise_ranges(table, stride, spans, *rest)

    monkeypatch.setattr(paging, "_advise_rows", rows)
    monkeypatch.setattr(paging, "_advise_ranges", ranges)
    return addresses


def addresses_of(table, rows):
    return {table.data_ptr() + table.element_size() * row for row in rows.tolist()}


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize(
    ("form", "weights"), [("sample_neighbor", None), ("sample_layer_neighbor", None), ("sample_neighbor", "w")]
)
def test_all_that_a_cold_batch_reads_is_requested(typed, form, weights, requested, tmp_path):
    whole = random_typed_graph() if typed else random_graph()
    whole.add_edge_attribute("w", torch.rand(whole.total_num_edges))
    whole.add_edge_attribute(gb.ORIGINAL_EDGE_ID, torch.arange(whole.total_num_edges))
    whole.save(tmp_path)
    mapped, items = gb.load_graph(tmp_path), gb.ItemSet(6, "seeds")

    def batches(graph):
        source = gb.ItemSampler(gb.HeteroItemSet({"u": items}) if typed else items, 6, seed=0)
        return list(getattr(source, form)(graph, [2, 2], prob_name=weights))

    expected = batches(whole)
    assert not requested
    assert_same(batches(mapped), expected)
    for layer in expected[0].sampled_subgraphs:
        positions = torch.cat([*layer.original_edge_ids.values()]) if typed else layer.original_edge_ids
        columns = layer.original_column_node_ids["u"] if typed else layer.original_column_node_ids
        assert (
            addresses_of(
                mapped.csc_indptr, columns + (mapped.node_type_offset[mapped.node_type_to_id["u"]] if typed else 0)
            )
            <= requested
        )
        tables = (
            mapped.indices,
            mapped.edge_attribute(gb.ORIGINAL_EDGE_ID),
            mapped.edge_attribute(weights),
            mapped.type_per_edge,
        )
        assert all(addresses_of(table, positions) <= requested for table in tables if table is not None)


def test_pages_are_requested_only_while_batches_reach_the_disk(requested, tmp_path, monkeypatch):
    random_graph().save(tmp_path)
    batches = iter(gb.ItemSampler(gb.ItemSet(200, "seeds"), 2).sample_neighbor(gb.load_graph(tmp_path), [2]))

    def requests(count, disk_reads):
        monkeypatch.setattr(paging, "disk_reads", disk_reads.__next__)
        return [requested.clear() or (next(batches) and bool(requested)) for _ in range(count)]

    assert requests(10, itertools.repeat(0)) == [True] + [False] * 9
    assert requests(11, itertools.count())[-3:] == [True] * 3
