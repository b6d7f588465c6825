"""`aggregate` and `edge_softmax` on the GPU, against the CPU's kernels."""

import copy
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gbpipes as gb
from gbpipes.kernels.messages import reduce_rows
from tests.gpu.support import INTERPRETING, moved

ROWS = 12


def csc_of(degrees=(0, 2, 1, 37, 0, 16, 5), dtype=torch.int32):
    """With parallel edges, and a column and a row that are longer than a tile."""
    indptr = torch.tensor([0, *degrees]).cumsum(0)
    indices = torch.randint(ROWS - 1, (int(indptr[-1]),))
    indices[::3] = 4
    return gb.CSCFormatBase(indptr.to(dtype), indices.to(dtype))


def on(device, csc):
    """A copy that is not checked, as if the arrays had changed since it was made."""
    csc = copy.copy(csc)
    vars(csc).update(moved(vars(csc), device))
    return csc


def with_gradients(function, csc, given, device):
    given = [tensor.to(device).requires_grad_() for tensor in map(torch.Tensor.detach, given)]
    out = function(on(device, csc), *given)
    assert out.device.type == device
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype).to(device)
    return moved([out.detach(), *torch.autograd.grad(out, given, grad)], "cpu")


def compare(function, csc, *given):
    actual, expected = (with_gradients(function, csc, given, device) for device in ("cuda", "cpu"))
    tolerance = {"rtol": 1e-5, "atol": 2e-5} if given[0].dtype == torch.float32 else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    return actual


def reducing(reduce):
    return lambda csc, x, weight=None: gb.aggregate(csc, x, reduce, edge_weight=weight)


@pytest.mark.parametrize(
    ("reduce", "row_shape", "weight_shape", "dtype"),
    [
        ("mean", (132,), None, torch.float32),
        ("mean", (1, 5), (3,), torch.float32),
        ("sum", (3, 5), (3,), torch.float64),
        ("sum", (8,), None, torch.bfloat16),
        ("max", (2, 4), (2,), torch.float32),
        ("min", (2, 4), (2,), torch.float32),
        pytest.param("sum", (), None, torch.float16, marks=pytest.mark.slow),
        pytest.param("max", (1, 130), (2,), torch.float64, marks=pytest.mark.slow),
    ],
)
def test_results_and_gradients_are_the_cpus(cuda, reduce, row_shape, weight_shape, dtype):
    csc = csc_of(dtype=torch.int64 if dtype == torch.float64 else torch.int32)
    weights = [] if weight_shape is None else [torch.randn(len(csc.indices), *weight_shape, dtype=dtype)]
    compare(reducing(reduce), csc, torch.randn(ROWS, *row_shape, dtype=dtype), *weights)


def test_a_columns_own_row_goes_before_its_mean(cuda):
    def side_by_side(csc, x):
        return reduce_rows(csc.indptr, csc.indices, x, None, "mean", with_own=True)

    compare(side_by_side, csc_of((3, 0, 6, 1)), torch.randn(ROWS, 1, 12)[..., ::2])


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_the_first_of_tied_edges_gets_the_gradient_and_nan_and_infinity_pass(cuda, reduce):
    csc, values = csc_of(), torch.tensor([0, 0, 1, 1, 1, torch.inf, -torch.inf, torch.nan])
    x = values[torch.randint(8, (ROWS, 2, 4))]
    x[:, 0, 0], x[:, 0, 1], x[:, 0, 2] = 1, torch.inf, -torch.inf
    compare(reducing(reduce), csc, x, torch.ones(len(csc.indices), 2))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_edge_softmax_is_the_cpus(cuda, dtype):
    csc = csc_of()
    scores = torch.randn(len(csc.indices), 3, dtype=dtype) * torch.tensor([1, 1, 1e4], dtype=dtype)
    scores[5, 0] = -torch.inf
    try:
        compare(gb.edge_softmax, csc, scores)
    except NotImplementedError as error:
        if INTERPRETING or not str(error).startswith("ex2"):
            raise
        pytest.skip("the kernel compiles, but the PTX emulator has no single-precision exponential")


@pytest.mark.parametrize(("columns", "width"), [(0, 4), (3, 4), (3, 0)])
def test_empty_layers_give_zeros(cuda, columns, width):
    csc = gb.CSCFormatBase(torch.zeros(columns + 1).int(), torch.zeros(0).int())
    assert not compare(reducing("max"), csc, torch.ones(columns, 2, width), torch.ones(0, 2))[0].any()
    compare(gb.edge_softmax, csc, torch.ones(0, 3, dtype=torch.float64))


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize(
    ("indptr", "indices", "bad"),
    [
        ([0, 1, 2, 3], [-1, 0, 2**30], [True, False, True]),
        ([0, 2**30, 2, 3], [0, 0, 0], [True, True, False]),
        ([1, 1, 2, 2], [0, 0, 0], [True, False, True]),
    ],
)
def test_a_column_with_a_bad_index_or_offset_gets_nan(cuda, reduce, indptr, indices, bad):
    csc = types.SimpleNamespace(indptr=torch.tensor(indptr).int(), indices=torch.tensor(indices).int())

    def function(csc, x, weights):
        return reduce_rows(csc.indptr, csc.indices, x, weights, reduce)

    out, *_ = with_gradients(function, csc, [torch.ones(2, 2, 4), torch.ones(3, 2)], "cuda")
    assert out.isnan().all(2).all(1).tolist() == bad


def test_nothing_is_read_back_and_no_tensor_has_features_for_each_edge(cuda):
    csc, sizes = moved(csc_of(), "cuda"), []
    x, scores = (torch.randn(shape).double().cuda().requires_grad_() for shape in [(ROWS, 3, 5), (len(csc.indices), 3)])

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    cuda.set_sync_debug_mode("error")
    with Sizes():
        gb.aggregate(csc, x, "sum", edge_weight=gb.edge_softmax(csc, scores)).sum().backward()
    assert max(sizes) == scores.numel() and x.grad.is_cuda and scores.grad.is_cuda
