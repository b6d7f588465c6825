import pytest
import torch
from torch import tensor

import gbpipes as gb


def test_isin():
    assert gb.isin(tensor([2, 3, 2**40]), tensor([3, 0], dtype=torch.int32)).tolist() == [False, True, False]
    with pytest.raises(AssertionError, match="two vectors"):
        gb.isin(tensor([[2]]), tensor([2]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64])
def test_index_select(dtype):
    table, index = (torch.arange(24).view(4, 3, 2) % 5).to(dtype), tensor([2, 0, 2], dtype=torch.int32)
    for view in (table, table[:, 1], table[:, 0, 0], table.transpose(0, 1)):
        assert torch.equal(gb.index_select(view, index), view[index])
    for wrong in (4, -1):
        with pytest.raises(IndexError, match=str(wrong)):
            gb.index_select(table, tensor([wrong]))
    with pytest.raises(AssertionError, match="one dimension"):
        gb.index_select(table, tensor([[0]]))


def test_indptr_edge_ids():
    indptr = tensor([0, 2, 2, 5], dtype=torch.int32)
    for ids, values, dtype in [
        (gb.indptr_edge_ids(indptr), [0, 1, 0, 1, 2], torch.int32),
        (gb.indptr_edge_ids(indptr, torch.int64, indptr[:-1], 5), [0, 1, 2, 3, 4], torch.int64),
        (
            gb.indptr_edge_ids(indptr, offset=tensor([10, 20, 2**40])),
            [10, 11, 2**40, 2**40 + 1, 2**40 + 2],
            torch.int64,
        ),
    ]:
        assert (ids.tolist(), ids.dtype) == (values, dtype)
    with pytest.raises(ValueError, match="3 columns"):
        gb.indptr_edge_ids(indptr, offset=tensor([1]))
