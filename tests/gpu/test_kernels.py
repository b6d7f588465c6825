import inspect

import numpy as np
import pytest
import torch

from gbpipes.kernels import cpu, gpu_kernels
from gbpipes.kernels.rules import DrawOptions, Filters
from tests.gpu.support import INTERPRETING, assert_same_as_cpu, moved

NODES = 90
KEY = 0x7EDC_BA98_7654_3210


def both(name, *args):
    """Call a kernel on each device, and compare the results or the errors."""
    try:
        expected = getattr(cpu, name)(*args)
    except Exception as error:
        with pytest.raises(type(error)) as raised:
            getattr(gpu_kernels(), name)(*moved(args, "cuda"))
        assert str(raised.value) == str(error)
        return error
    assert_same_as_cpu(getattr(gpu_kernels(), name)(*moved(args, "cuda")), expected)
    return expected


def columns(dtype=torch.int32, degrees=(0, 1, 3, 4, 5, 17, 64, 65, 150, 0, 9, 30)):
    """Ranges and sources. Long columns repeat their sources, so LABOR meets ties."""
    ends = torch.tensor([0, *degrees]).cumsum(0)
    indices = torch.from_numpy(np.random.default_rng(0).integers(NODES, size=int(ends[-1]))).to(dtype)
    return torch.stack([ends[:-1], ends[1:]]), indices


def weights_for(indices, dtype):
    rng = np.random.default_rng(1)
    return torch.from_numpy(rng.exponential(size=len(indices)) * (rng.random(len(indices)) < 0.7)).to(dtype)


def test_both_back_ends_have_the_same_functions(cuda):
    for name in cpu.__all__:
        ours, theirs = (list(inspect.signature(getattr(m, name)).parameters) for m in (gpu_kernels(), cpu))
        assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("bound", [1, 1000, 2**40 + 3])
def test_random_integers(cuda, bound):
    drawn = gpu_kernels().random_integers(KEY, 2**62 - 5, bound, 600, torch.device("cuda"))
    assert_same_as_cpu(drawn, cpu.random_integers(KEY, 2**62 - 5, bound, 600, torch.device("cpu")))


@pytest.mark.parametrize(
    "dtype, shape",
    [(torch.float32, (100,)), (torch.bool, ()), (torch.bfloat16, (3,)), (torch.int32, ()), (torch.int8, (2, 515))],
)
def test_take_rows(cuda, dtype, shape):
    table = (torch.rand(7, *shape, generator=torch.Generator().manual_seed(0)) * 3).floor().to(dtype)
    ids = torch.tensor([6, 0, 3, 3])
    both("take_rows", table, ids)
    both("take_rows", table, ids[:0].int())
    assert_same_as_cpu(gpu_kernels().take_rows(table.pin_memory(), ids.cuda()), table[ids])


def test_rows_that_are_not_plain_bytes(cuda):
    ids = torch.tensor([1, 1, 0])
    both("take_rows", torch.empty(2, 0), ids)
    table = torch.arange(6.0).view(3, 2).cuda()
    assert gpu_kernels().take_rows(table.T, ids.cuda()).tolist() == [[1, 3, 5], [1, 3, 5], [0, 2, 4]]
    gpu_kernels().take_rows(table.requires_grad_(), ids.cuda()).sum().backward()
    assert table.grad.tolist() == [[1, 1], [2, 2], [0, 0]]


def test_host_memory_that_is_not_pinned_is_refused(cuda):
    with pytest.raises(ValueError, match="cannot read"):
        gpu_kernels().take_rows(torch.ones(3), torch.tensor([0]).cuda())


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_ids_out_of_range_are_python_errors(cuda, bad):
    ids, indptr = torch.tensor([0, 4, bad, 9]), torch.arange(6)
    for call in [("check_ids", ids, 5, "Node"), ("take_rows", torch.ones(5, 2), ids), ("compact", ids[:1], ids, 5)]:
        assert isinstance(both(*call), IndexError)
    assert isinstance(both("column_ranges", indptr, ids, 0, 5, 5), IndexError)


def test_damaged_graphs_are_python_errors(cuda):
    ranges, indices = columns()
    assert isinstance(both("column_ranges", torch.tensor([0, 9, 2]), torch.tensor([0]), 0, 2, 2), ValueError)
    assert isinstance(both("type_ranges", torch.tensor([[0], [3]]), torch.tensor([0, 1, 2]), [0, 2]), ValueError)
    for draw in (DrawOptions(3, False, KEY, 0), DrawOptions(-1, False, KEY, 0)):
        assert isinstance(both("pick_edges", ranges, indices, draw, None, 10, 50, torch.int32), ValueError)
    for weight in (-1.0, float("nan"), float("inf")):
        filters = Filters(torch.ones(len(indices)).index_fill_(0, torch.tensor(20), weight))
        error = both("pick_edges", ranges, indices, DrawOptions(2, False, KEY, 0), filters, 0, NODES, torch.int32)
        assert "Edge 20" in str(error)


def test_ranges(cuda):
    ranges, indices = columns()
    indptr = torch.cat([ranges[0], ranges[1, -1:]]).int()
    both("column_ranges", indptr, torch.tensor([7, 0, 0, 3], dtype=torch.int32), 2, 8, len(indices))
    types = torch.cat([(indices[a:b] % 3 * 2).sort().values for a, b in ranges.T.tolist()]).to(torch.uint8)
    both("type_ranges", ranges, types, [0, 1, 2, 4])
    both("type_ranges", ranges[:, :1].contiguous(), types, [])


@pytest.mark.parametrize("fanout", [-1, 0, 1, 4, 11, 20])
@pytest.mark.parametrize("replace, labor", [(False, False), (True, False), (False, True)])
def test_unweighted_picks(cuda, fanout, replace, labor):
    dtype = torch.int64 if fanout == 4 else torch.int32
    both("pick_edges", *columns(dtype), DrawOptions(fanout, replace, KEY, 3 << 24, labor), None, 0, NODES, dtype)


def test_labor_with_a_program_for_each_column_and_wide_ids(cuda):
    ranges, indices = columns(torch.int64, (2, 200, 40))
    draw = DrawOptions(7, False, KEY, 1, True)
    both("pick_edges", ranges, (indices << 31) + 5, draw, None, 5, 2**40, torch.int64)
    both("pick_edges", ranges, indices * 0, draw, None, 0, 1, torch.int64)


@pytest.mark.parametrize(
    "fanout, replace, labor, weighted",
    [(5, False, True, False), (-1, False, False, False), (5, False, False, True), (5, True, False, True)],
)
def test_hubs(cuda, fanout, replace, labor, weighted):
    """A column of 1,024 edges is the longest that is no hub."""
    ranges, indices = columns(degrees=(1025, 3, 1024, 2100))
    filters = Filters(weights_for(indices, torch.float32)) if weighted else None
    both("pick_edges", ranges, indices, DrawOptions(fanout, replace, KEY, 1, labor), filters, 0, NODES, torch.int32)


@pytest.mark.slow
def test_hubs_that_share_a_program(cuda):
    ranges, indices = columns(degrees=(1100, 1030, *[1] * 510, 1200, 2))
    both("pick_edges", ranges, indices, DrawOptions(5, False, KEY, 1, True), None, 0, NODES, torch.int32)


def test_weights_of_any_magnitude(cuda):
    ranges, indices = columns(degrees=(40, 40, 40, 40))
    exponents = np.random.default_rng(5).uniform([[-300], [-300], [290], [-1]], [[300], [-290], [300], [1]], (4, 40))
    filters = Filters(torch.from_numpy(10.0**exponents).view(-1))
    both("pick_edges", ranges, indices, DrawOptions(7, False, KEY, 0), filters, 0, NODES, torch.int32)


@pytest.mark.parametrize("count", [1024, 2049, pytest.param(2**19 + 1, marks=pytest.mark.slow)])
def test_prefix_sums_over_several_programs(cuda, count):
    """Beyond 2**19 entries, each program sums several blocks."""
    rng = np.random.default_rng(6)
    ids = torch.from_numpy(rng.integers(count, size=count, dtype=np.int32))
    both("compact", ids[:1000], ids[1000:], count)
    ranges, indices = columns(degrees=rng.integers(4, size=min(count, 2049)).tolist())
    both("pick_edges", ranges, indices, DrawOptions(2, False, KEY, 0), None, 0, NODES, torch.int32)


def sparse(shape, dtype):
    """A huge tensor that kernels can read. On the simulated GPU its untouched pages take no memory."""
    if not INTERPRETING:
        return torch.empty(shape, dtype=dtype, device="cuda")
    from tests.gpu.simulator import memory

    tensor = torch.empty(shape, dtype=dtype)
    memory(tensor).place = "gpu"
    return tensor


@pytest.mark.parametrize("labor", [False, True])
def test_positions_beyond_32_bits(cuda, labor):
    ranges, indices = columns(torch.int8)
    graph, draw = sparse(2**31 + len(indices), torch.int8), DrawOptions(4, False, KEY, 0, labor)
    graph[2**31 :] = indices.cuda()
    indptr, positions, sources = cpu.pick_edges(ranges, indices.int(), draw, None, 0, NODES, torch.int64)
    picked = gpu_kernels().pick_edges(ranges.cuda() + 2**31, graph, draw, None, 0, NODES, torch.int64)
    assert_same_as_cpu(picked, (indptr, positions + 2**31, sources.to(torch.int8)))


def test_rows_beyond_32_bits(cuda):
    count = 2**31 // 3 + 9
    table, rows = sparse((count, 3), torch.uint8), torch.arange(6, dtype=torch.uint8).view(2, 3)
    table[-2:] = rows.cuda()
    ids = torch.tensor([count - 2, count - 1], dtype=torch.int32)
    assert_same_as_cpu(gpu_kernels().take_rows(table, ids.cuda()), rows)


@pytest.mark.parametrize(
    "dtype, fanout, replace, labor",
    [
        (torch.float32, 4, False, False),
        (torch.float64, 4, True, False),
        (torch.bfloat16, 4, False, True),
        (torch.float16, -1, False, False),
        (torch.bool, 9, False, False),
        (torch.float32, 3, True, True),
    ],
)
def test_weighted_picks(cuda, dtype, fanout, replace, labor):
    """Only the distribution is promised. But the variates are the same, so only rounding could tell them apart."""
    ranges, indices = columns()
    draw, filters = DrawOptions(fanout, replace, KEY, 2, labor), Filters(weights_for(indices, dtype))
    both("pick_edges", ranges, indices, draw, filters, 0, NODES, torch.int32)


@pytest.mark.parametrize("share, replace", [(0.0, True), (1.0, False), (0.3, False), (0.3, True)])
def test_labor_with_replacement_or_drift(cuda, share, replace):
    """No column repeats a source, since with replacement the devices may choose differently among parallel edges."""
    ranges, indices = columns()
    draw, distinct = (
        DrawOptions(3, replace, KEY, 1, True, 77, share),
        torch.arange(len(indices), dtype=torch.int32) % 151,
    )
    both("pick_edges", ranges, distinct, draw, None, 0, 151, torch.int32)


@pytest.mark.parametrize("options", [{}, {"labor": True}, {"latest": True}, {"replace": True}])
def test_times_and_banned_edges(cuda, options):
    (ranges, indices), rng = columns(), np.random.default_rng(2)
    count, types = ranges.shape[1], (indices % 2).to(torch.uint8)
    filters = Filters(
        edge_times=torch.from_numpy(rng.integers(20, size=len(indices))),
        node_times=torch.from_numpy(rng.integers(2, 16, size=NODES)),
        before=torch.from_numpy(rng.integers(10, 20, size=count)),
        after=torch.full((count,), 2),
        banned=torch.stack([torch.from_numpy(rng.integers(n, size=600)) for n in (2, NODES, count)], 1),
        columns=torch.arange(count),
        type_per_edge=types,
    )
    draw = DrawOptions(3, False, KEY, 1)._replace(**options)
    both("pick_edges", ranges, indices, draw, filters, 0, NODES, torch.int32)


def test_no_columns(cuda):
    ranges, indices = columns()
    none, timed = ranges[:, :0].contiguous(), Filters(edge_times=indices.long(), before=torch.empty(0).long())
    for filters in (None, timed):
        picked = both("pick_edges", none, indices, DrawOptions(3, False, KEY, 0), filters, 0, NODES, torch.int32)
    both("edges_within", picked, none, 0, NODES)


def test_edges_within(cuda):
    ranges, indices = columns()
    picked = cpu.pick_edges(ranges, indices + 7, DrawOptions(6, False, KEY, 0), None, 0, NODES + 7, torch.int32)
    narrower = torch.stack([(ranges[0] + ranges[1]) // 2, ranges[1]])
    both("edges_within", picked, narrower, 7, NODES)
    assert isinstance(both("edges_within", picked, narrower, 7, 20), ValueError)


@pytest.mark.parametrize("last_copy", [False, True])
@pytest.mark.parametrize("bound, scale", [(NODES, 1), (None, -(2**40)), (2**50, 2**40)])
def test_compact(cuda, last_copy, bound, scale):
    dtype = torch.int32 if scale == 1 else torch.int64
    ids = torch.from_numpy(np.random.default_rng(3).integers(NODES, size=700) * scale).to(dtype)
    both("compact", ids[:40], ids[40:], bound, last_copy)
    both("compact", ids[:0], ids[:0], bound, last_copy)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_compact_per_seed(cuda, dtype):
    ids, owners = torch.from_numpy(np.random.default_rng(3).integers([[20], [9]], size=(2, 300)))
    rows, row_owners, places = both(
        "compact_per_seed", ids[:40].to(dtype), owners[:40], ids[40:].to(dtype), owners[40:]
    )
    pairs = list(zip(ids.tolist(), owners.tolist()))
    wanted = pairs[:40] + [pair for pair in dict.fromkeys(pairs) if pair not in pairs[:40]]
    assert list(zip(rows.tolist(), row_owners.tolist())) == wanted and rows.dtype == places.dtype == dtype
    assert places.tolist() == [wanted.index(pair) for pair in pairs[40:]]


def test_finding_and_deleting_edges(cuda):
    (ranges, indices), rng = columns(), np.random.default_rng(4)
    indptr, rows, targets = torch.cat([ranges[0], ranges[1, -1:]]), torch.arange(NODES) << 33, torch.arange(12) % 7
    sources, destinations = (torch.from_numpy(rng.integers(n, size=99)) for n in (NODES, 7))
    _, found = both("find_edges", indptr, indices, rows, targets, sources << 33, destinations)
    assert 0 < len(found) < len(indices)
    both("find_edges", indptr, indices, None, targets, sources, destinations)
    both("find_edges", indptr, indices, None, targets, sources[:0], destinations[:0])
    both("delete_rows", torch.arange(len(indices) * 2.0).view(-1, 2), found)
    both("repeat_by_column", indptr, targets, len(indices))
