"""`aggregate` and `edge_softmax` against loops over the columns."""

import gc
import weakref

import pytest
import torch

import gbpipes as gb
from gbpipes.kernels import messages

REDUCTIONS = ("sum", "mean", "max", "min")
ROWS = 9


def random_csc(columns=7, rows=ROWS, most=4, seed=0):
    """With empty columns and parallel edges."""
    generator = torch.Generator().manual_seed(seed)
    degrees = torch.randint(most + 1, (columns,), generator=generator)
    degrees[:2] = torch.tensor([0, 2])
    indptr = torch.cat([torch.zeros(1), degrees.cumsum(0)]).int()
    indices = torch.randint(rows, (int(indptr[-1]),), generator=generator).int()
    indices[1] = indices[0]
    return gb.CSCFormatBase(indptr, indices)


def looped(csc, x, reduce, weight=None):
    rows = x[csc.indices.long()]
    rows = rows if weight is None else rows * weight.reshape(*weight.shape, *[1] * (x.ndim - weight.ndim))
    how = {"sum": lambda t: t.sum(0), "mean": lambda t: t.mean(0), "max": lambda t: t.max(0)[0]}
    how["min"] = lambda t: t.min(0)[0]
    parts = rows.split(csc.indptr.diff().tolist())
    return torch.stack([how[reduce](part) if len(part) else part.sum(0) for part in parts])


def inputs(csc, row_shape, weight_shape, dtype=torch.float64, rows=ROWS):
    torch.manual_seed(0)
    x = torch.randn(rows, *row_shape, dtype=dtype, requires_grad=True)
    if weight_shape is None:
        return [x]
    return [x, torch.randn(len(csc.indices), *weight_shape, dtype=dtype, requires_grad=True)]


def with_gradients(function, given):
    out = function(*given)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return [out, *torch.autograd.grad(out, given, grad)]


def ours(csc, reduce):
    return lambda x, weight=None: gb.aggregate(csc, x, reduce, edge_weight=weight)


@pytest.fixture(params=["kernels", "torch's operations"])
def either_way(request, monkeypatch):
    if request.param != "kernels":
        monkeypatch.setattr("gbpipes.training.messages.reduce_rows", messages.portable_reduce)
        monkeypatch.setattr("gbpipes.training.messages.softmax_by_column", messages.portable_softmax)


SHAPES = [
    ((), None),
    ((0,), None),
    ((37,), None),
    ((2, 3), None),
    ((21,), ()),
    ((21,), (1,)),
    ((3,), (3,)),
    ((3, 21), (3,)),
    ((3, 5), (3, 1)),
    ((1, 21), (3,)),
    ((2, 1, 5), (2, 3)),
    ((2, 3, 5), (1, 3)),
]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("row_shape", "weight_shape"), SHAPES)
def test_results_and_gradients_are_those_of_a_loop(either_way, reduce, row_shape, weight_shape):
    csc = random_csc()
    given = inputs(csc, row_shape, weight_shape)
    wanted = with_gradients(lambda *both: looped(csc, both[0], reduce, *both[1:]), given)
    torch.testing.assert_close(with_gradients(ours(csc, reduce), given), wanted)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_first_and_second_derivatives_match_finite_differences(reduce):
    csc = random_csc()
    given = inputs(csc, (2, 2), (2,))
    assert torch.autograd.gradcheck(ours(csc, reduce), given)
    assert torch.autograd.gradgradcheck(ours(csc, reduce), given, fast_mode=True)


def test_weights_that_depend_on_x_get_each_gradient_once_in_a_graph_that_is_kept():
    csc = random_csc()
    (x,) = inputs(csc, (3,), None)
    loss = gb.aggregate(csc, x, edge_weight=x[csc.indices.long(), 0]).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x, create_graph=True), torch.autograd.grad(loss, x))


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_the_first_of_tied_edges_gets_the_gradient_and_nan_and_infinity_pass(either_way, reduce):
    csc = gb.CSCFormatBase(torch.tensor([0, 2, 5, 6, 7]).int(), torch.tensor([1, 0, 0, 2, 1, 3, 4]).int())
    x = torch.tensor([1, 1, torch.nan, -torch.inf, torch.inf], dtype=torch.float64, requires_grad=True)
    out = gb.aggregate(csc, x, reduce)
    out.sum().backward()
    torch.testing.assert_close(out, x[1:], equal_nan=True)
    assert x.grad.tolist() == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_float_of_16_bits_is_read_exactly_and_sums_take_32(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = torch.cat([x, x[:5]]).view(-1, 21)
    each = gb.CSCFormatBase(torch.arange(len(x) + 1).int(), torch.arange(len(x)).int())
    torch.testing.assert_close(gb.aggregate(each, x, "sum"), x, rtol=0, atol=0, equal_nan=True)
    many = gb.CSCFormatBase(torch.tensor([0, 4096]).int(), torch.zeros(4096).int())
    one = torch.ones(1, 21, dtype=dtype, requires_grad=True)
    out = gb.aggregate(many, one, "sum")
    out.sum().backward()
    assert out.dtype == one.grad.dtype == dtype and (out == 4096).all() and (one.grad == 4096).all()


def test_under_autocast_narrow_rows_meet_wide_weights():
    csc, linear = random_csc(), torch.nn.Linear(4, 6)
    x, weight = inputs(csc, (4,), (), torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        rows = linear(x)
        out = gb.aggregate(csc, rows, edge_weight=gb.edge_softmax(csc, weight))
    out.sum().backward()
    torch.testing.assert_close(out, looped(csc, rows.float(), "mean", gb.edge_softmax(csc, weight)))
    assert rows.dtype == torch.bfloat16 and x.grad.abs().sum() > 0 and weight.grad.abs().sum() > 0


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_any_number_of_threads_gives_the_same_bits(reduce):
    csc, before, results = random_csc(3000, 2000, 12), torch.get_num_threads(), []
    given = inputs(csc, (2, 21), (2,), torch.float32, rows=2000)

    def attend(x, scores):
        return gb.aggregate(csc, x, reduce, edge_weight=gb.edge_softmax(csc, scores))

    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(with_gradients(attend, given))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    torch.testing.assert_close(results[0][0], looped(csc, given[0], reduce, gb.edge_softmax(csc, given[1])))


def test_a_threaded_call_keeps_nothing_alive():
    csc, x = random_csc(3000, 2000, 12), torch.zeros(2000, 40).numpy().copy()
    gc.disable()
    try:
        alive = weakref.ref(x)
        gb.aggregate(csc, torch.from_numpy(x))
        del x
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 1)])
def test_edge_softmax_is_a_softmax_in_each_column(either_way, shape):
    csc = random_csc()
    scores = inputs(csc, (), shape)[1:]

    def by_column(scores):
        return torch.cat([part.softmax(0) for part in scores.split(csc.indptr.diff().tolist())])

    torch.testing.assert_close(
        with_gradients(lambda scores: gb.edge_softmax(csc, scores), scores), with_gradients(by_column, scores)
    )
    torch.testing.assert_close(gb.edge_softmax(csc, 1e4 * scores[0]), by_column(1e4 * scores[0]))
    assert torch.autograd.gradgradcheck(lambda scores: gb.edge_softmax(csc, scores), scores, fast_mode=True)


def test_strided_inputs_and_64_bit_ids_change_nothing():
    csc = random_csc()
    x = inputs(csc, (10,), None, torch.float32)[0]
    wide = gb.CSCFormatBase(csc.indptr.long(), csc.indices.long().repeat_interleave(2)[::2])
    assert torch.equal(gb.aggregate(wide, x[:, ::2]), gb.aggregate(csc, x)[:, ::2])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_layer_with_no_edges_or_no_columns_gives_zeros(either_way, reduce):
    for columns in (0, 3):
        csc = gb.CSCFormatBase(torch.zeros(columns + 1).int(), torch.zeros(0).int())
        out, for_x, _ = with_gradients(ours(csc, reduce), inputs(csc, (2, 3), (2,), rows=columns))
        assert out.shape == (columns, 2, 3) and not out.any() and not for_x.any()
        assert gb.edge_softmax(csc, torch.zeros(0, 2).double()).shape == (0, 2)


def batches(typed=False):
    """One batch, unpadded and padded."""
    torch.manual_seed(0)
    edges, seeds = torch.randint(40, (2, 150)).int(), gb.ItemSet(torch.arange(6).int(), names="seeds")
    graph = gb.from_edges({"a:r:b": edges, "b:s:b": edges.flip(0)} if typed else edges)
    pipe = gb.ItemSampler(gb.HeteroItemSet({"b": seeds}) if typed else seeds, 6, seed=0).sample_neighbor(graph, [3])
    again = gb.ItemSampler(gb.HeteroItemSet({"b": seeds}) if typed else seeds, 6, seed=0).sample_neighbor(graph, [3])
    return next(iter(pipe)), next(iter(again.pad_to_fixed_size()))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_padding_changes_no_real_column_whatever_it_holds(reduce):
    plain, padded = batches()
    (layer,), (larger,), table = plain.sampled_subgraphs, padded.sampled_subgraphs, torch.randn(40, 5).double()
    x = torch.where(larger.rows_mask[:, None], table[padded.input_nodes], torch.nan)
    wanted = gb.aggregate(layer, table[plain.input_nodes], reduce)
    assert torch.equal(gb.aggregate(larger, x, reduce)[larger.columns_mask], wanted)
    assert torch.equal(gb.aggregate(plain.blocks[0], table[plain.input_nodes], reduce), wanted)


def test_a_typed_layer_gives_a_result_for_each_edge_type():
    (layer,) = batches(typed=True)[0].sampled_subgraphs
    x = {name: torch.randn(len(ids), 2).double() for name, ids in layer.original_row_node_ids.items()}
    scores = {name: torch.randn(len(csc.indices)).double() for name, csc in layer.sampled_csc.items()}
    weights = gb.edge_softmax(layer, scores)
    wanted = {name: looped(csc, x[name[0]], "sum", weights[name]) for name, csc in layer.sampled_csc.items()}
    torch.testing.assert_close(gb.aggregate(layer, x, "sum", edge_weight=weights), wanted)
    with pytest.raises(KeyError, match="must have the node type 'a'"):
        gb.aggregate(layer, {"b": x["b"]})
    with pytest.raises(KeyError, match="a:x:b"):
        gb.aggregate(layer, x, edge_weight={"a:x:b": weights["a:r:b"]})
    with pytest.raises(ValueError, match="one edge type"):
        gb.aggregate(layer, x["b"])


def test_a_whole_graph_is_a_layer():
    assert gb.aggregate(gb.from_edges(([0, 1, 0], [1, 2, 2])), torch.tensor([2.0, 4, 8])).tolist() == [0, 2, 3]


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_it_compiles_whole(reduce):
    (layer,) = batches()[1].sampled_subgraphs
    given = inputs(layer.sampled_csc, (2, 3), (2,), rows=len(layer.original_row_node_ids))

    def attend(x, scores):
        return gb.aggregate(layer, x, reduce, edge_weight=gb.edge_softmax(layer, scores))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, given), with_gradients(attend, given), rtol=0, atol=0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_another_device_reads_nothing_back(reduce):
    csc = random_csc()
    x, scores = (tensor.to("meta") for tensor in inputs(csc, (2, 3), (2,)))
    csc = gb.CSCFormatBase(csc.indptr.to("meta"), csc.indices.to("meta"))
    out = gb.aggregate(csc, x, reduce, edge_weight=gb.edge_softmax(csc, scores))
    assert out.shape == (7, 2, 3) and torch.autograd.grad(out.sum(), x)[0].shape == x.shape


def altered(**parts):
    csc = gb.CSCFormatBase(torch.tensor([0, 1, 2]).int(), torch.tensor([0, 1]).int())
    vars(csc).update({name: torch.tensor(values).int() for name, values in parts.items()})
    return csc


@pytest.mark.parametrize(
    ("layer", "x", "options", "error", "message"),
    [
        (altered(indices=[0, 2]), torch.ones(2, 1), {}, IndexError, "from row 2, but x has 2 rows"),
        (altered(indices=[-1, 0]), torch.ones(2, 1), {}, IndexError, "from row -1"),
        (altered(indptr=[0, 9, 2]), torch.ones(2, 1), {}, ValueError, "must rise from 0"),
        (altered(indptr=[1, 1, 2]), torch.ones(2, 1), {}, ValueError, "must rise from 0"),
        (altered(indptr=[0, 1, 3]), torch.ones(2, 1), {}, ValueError, "must rise from 0"),
        (altered(indptr=[]), torch.ones(2, 1), {}, ValueError, "must start with 0"),
        (altered(indices=[[0, 1]]), torch.ones(2, 1), {}, TypeError, "int32 or int64 vector"),
        (torch.ones(2, 2), torch.ones(2, 1), {}, TypeError, "layer must be one of"),
        (altered(), torch.ones(2, 1).long(), {}, TypeError, "must hold floats"),
        (altered(), torch.ones(2, 1).to_sparse(), {}, TypeError, "dense tensor"),
        (altered(), torch.ones(2, 1, device="meta"), {}, ValueError, "x is on meta"),
        (altered(), torch.ones(2, 1), {"reduce": "add"}, ValueError, "reduce must be one of"),
        (altered(), torch.ones(2, 1), {"edge_weight": torch.ones(3)}, ValueError, "each of 2 edges"),
        (altered(), torch.ones(2, 4), {"edge_weight": torch.ones(2, 2)}, ValueError, r"\(edges, heads\)"),
        (batches()[0].sampled_subgraphs[0], torch.ones(40, 1), {}, ValueError, "first layer"),
    ],
)
def test_bad_input_is_named(layer, x, options, error, message):
    with pytest.raises(error, match=message):
        gb.aggregate(layer, x, **options)


def test_edge_softmax_checks_its_input_too():
    with pytest.raises(ValueError, match="must rise from 0"):
        gb.edge_softmax(altered(indptr=[0, 9, 2]), torch.ones(2))
    with pytest.raises(TypeError, match="must hold floats"):
        gb.edge_softmax(altered(), torch.ones(2).int())
