"""Our matrix products, which run on any processor though few choose them, against torch's in float64."""

import pytest
import torch

from gbpipes.kernels.cpu import matmul
from gbpipes.nn.linear import linear


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1, 64), (5, 7, 128), (97, 12, 64), (1001, 50, 192)])
def test_products_of_any_height_and_depth(rows, depth, width):
    torch.manual_seed(0)
    x, right, bias, grad = (torch.randn(shape) for shape in [(rows, depth), (depth, width), (width,), (rows, width)])
    ours = [matmul.product(x, right, bias), matmul.product(x, right, None), *matmul.transposed_product(x, grad)]
    x, right, bias, grad = (tensor.double() for tensor in (x, right, bias, grad))
    wanted = [x @ right + bias, x @ right, grad.T @ x, grad.sum(0)]
    torch.testing.assert_close(ours, wanted, check_dtype=False, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("depth", "bias"), [(3, True), (64, False)])
def test_a_linear_map_has_torchs_gradients_and_the_same_bits_on_any_number_of_threads(monkeypatch, depth, bias):
    monkeypatch.setattr(matmul, "faster_than_torch", lambda: True)
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in [(4099, depth), (64, depth), (64,)]][: 2 + bias]

    def results(function, threads):
        torch.set_num_threads(threads)
        first = torch.autograd.grad(function(*given).square().mean(), given, create_graph=True)
        out = function(*given).mul_(2)
        return [out, *torch.autograd.grad(out.square().mean(), given), *torch.autograd.grad(first[1].sum(), given)]

    before = torch.get_num_threads()
    try:
        one, three, wanted = results(linear, 1), results(linear, 3), results(torch.nn.functional.linear, 1)
    finally:
        torch.set_num_threads(before)
    assert "_Linear" in type(linear(*given).grad_fn).__name__ and all(map(torch.equal, one[:3], three[:3]))
    torch.testing.assert_close(one, wanted, rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(*given).dtype == torch.bfloat16
