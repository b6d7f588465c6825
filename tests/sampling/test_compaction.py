import pytest
import torch
from torch import tensor

import gbpipes as gb
from tests.support import plain, small_graph, small_typed_graph


@pytest.mark.parametrize(("dtype", "scale"), [(torch.int32, 1), (torch.int64, 2**40), (torch.int64, -1)])
@pytest.mark.parametrize("size", [0, 7, 30_000])
def test_ids_are_numbered_by_first_appearance(dtype, scale, size):
    ids = torch.randint(size // 2 + 1, (size,), dtype=dtype, generator=torch.Generator().manual_seed(0)) * scale
    pieces = [ids[: size // 3], ids[:0], ids[size // 3 :]]
    unique, compacted = gb.unique_and_compact(pieces)
    assert unique.tolist() == list(dict.fromkeys(ids.tolist())) and unique.dtype == dtype
    assert plain([unique[places] for places in compacted]) == plain(pieces)


def test_types_are_numbered_apart_and_shapes_kept():
    nodes = {"a": [tensor([5, 2], dtype=torch.int32), tensor([[2**35, 2]])], "b": [tensor([2, 2])]}
    assert plain(gb.unique_and_compact(nodes)) == [
        {"a": [5, 2, 2**35], "b": [2]},
        {"a": [[0, 1], [[2, 1]]], "b": [[0, 0]]},
    ]


def test_offsets_come_only_with_a_rank():
    seeds = tensor([2, 0])
    edges = small_graph().in_subgraph(seeds).sampled_csc
    for function, arguments, count in [
        (gb.unique_and_compact, [[seeds]], 2),
        (gb.unique_and_compact_csc_formats, [edges, seeds], 5),
    ]:
        assert len(function(*arguments)) == len(function(*arguments, async_op=True).wait()) == 2
        assert function(*arguments, rank=0)[2].tolist() == function(*arguments, 0, 1)[2].tolist() == [0, count]
        with pytest.raises(NotImplementedError, match="Cooperative"):
            function(*arguments, 1, 2)


def test_one_hop_with_and_without_merging():
    seeds = tensor([2, 0])
    edges = small_graph().in_subgraph(seeds).sampled_csc
    merged, apart = {"indptr": [0, 2, 4], "indices": [1, 2, 3, 4]}, {"indptr": [0, 2, 4], "indices": [2, 3, 4, 5]}
    assert plain(gb.unique_and_compact_csc_formats(edges, seeds)) == [[2, 0, 4, 3, 1], merged]
    assert plain(gb.compact_csc_format(edges, seeds)) == [[2, 0, 0, 4, 3, 1], apart]
    assert gb.compact_csc_format(edges, seeds, tensor([7, 9]))[2].tolist() == [7, 9, 7, 7, 9, 9]
    assert edges.indices.tolist() == [0, 4, 3, 1]


def test_a_typed_hop_is_scanned_type_by_type():
    seeds = {"i": tensor([1]), "u": tensor([0])}
    edges = small_typed_graph().in_subgraph(seeds).sampled_csc
    rows, compacted = gb.unique_and_compact_csc_formats(edges, seeds)
    assert plain(rows) == {"u": [0, 1], "i": [1]}
    assert [csc.indices.tolist() for csc in compacted.values()] == [[1], [1], [0]]
    rows, _, times = gb.compact_csc_format(edges, seeds, {"i": tensor([20]), "u": tensor([10])})
    assert plain([rows, times]) == [{"u": [0, 1, 1], "i": [1, 1]}, {"u": [10, 10, 20], "i": [20, 10]}]


@pytest.mark.parametrize("function", [gb.unique_and_compact_csc_formats, gb.compact_csc_format])
def test_columns_must_match_the_nodes(function):
    edges = gb.CSCFormatBase(tensor([0, 1]), tensor([3]))
    with pytest.raises(AssertionError, match="2 nodes need 3"):
        function(edges, tensor([0, 1]))
    with pytest.raises(TypeError, match="dict by type of each"):
        function({"a:r:b": edges}, tensor([0]))


def test_falling_offsets_are_refused():
    csc, nodes = gb.CSCFormatBase(torch.tensor([0, 9, 2]), torch.tensor([1, 2])), torch.tensor([1, 2])
    with pytest.raises(ValueError, match="column 1"):
        gb.compact_csc_format(csc, nodes, nodes)
