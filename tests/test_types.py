"""Tensors that have no storage of their own, or no strides."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import gbpipes as gb
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*prototype stage", "ignore:To choose fixed sizes")


class Wrapper(torch.Tensor):
    """The least wrapper subclass."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


def pyg_wrapper(tensor):
    pyg = pytest.importorskip("torch_geometric", minversion="2.6")
    return pyg.Index(tensor) if tensor.ndim == 1 else pyg.EdgeIndex(tensor)


def sampled(wrap):
    graph = gb.from_edges(wrap(torch.tensor([[1, 2, 0], [0, 0, 1]])), edge_attributes={"t": wrap(torch.arange(3))})
    items = gb.ItemSet((wrap(torch.arange(2)), wrap(torch.tensor([2, 9]))), ("seeds", "timestamp"))
    store = gb.BasicFeatureStore({("node", None, "x"): wrap(torch.arange(3))})
    pipe = gb.ItemSampler(items, 2, shuffle=True, seed=0)
    return list(pipe.temporal_sample_neighbor(graph, [2], edge_timestamp_attr_name="t").fetch_feature(store, ["x"]))


def edited(wrap):
    def edit(batch):
        layer = batch.sampled_subgraphs[0]
        layer.original_edge_ids, batch.labels = wrap(layer.original_edge_ids), wrap(torch.tensor([1]))
        return batch

    pipe = gb.ItemSampler(gb.ItemSet(torch.tensor([[1, 0]]), "seeds"), 1, seed=0)
    pipe = pipe.sample_neighbor(gb.from_edges(([1, 2, 0], [0, 0, 1])), [-1]).map(edit)
    return list(pipe.exclude_seed_edges().pad_to_fixed_size())


def small_graphs(wrap):
    edges, attributes = wrap(torch.tensor([[0], [1]])), {"x": wrap(torch.arange(3))}
    return gb.GraphSet.from_arrays(
        num_nodes=wrap(torch.tensor([2, 1])), num_edges=[1, 0], edge_index=edges, node_attributes=attributes
    ).batch([1, 0])


def cached(wrap):
    cache = gb.CPUFeatureCache((4,), torch.int64)
    cache.replace(wrap(torch.arange(2)), wrap(torch.tensor([7, 8])))
    return cache.query(wrap(torch.arange(2)))[0]


def selected(wrap):
    return gb.index_select(wrap(torch.arange(9))[2:], wrap(torch.tensor([3, 0])))


@pytest.mark.parametrize("wrap", [Wrapper, pyg_wrapper])
@pytest.mark.parametrize("use", [sampled, edited, small_graphs, cached, selected])
def test_a_wrapper_gives_what_its_values_give(use, wrap):
    assert_same(use(wrap), use(torch.clone))


@pytest.mark.parametrize("use", [sampled, small_graphs, selected])
def test_a_tensor_without_values_is_refused(use):
    with pytest.raises(TypeError, match="FakeTensor, which has no storage"):
        use(FakeTensorMode().from_tensor)


def test_sparse_and_nested_tensors_are_refused():
    with pytest.raises(TypeError, match="to_dense"):
        gb.ItemSet(torch.arange(3).to_sparse())
    with pytest.raises(TypeError, match="nested"):
        gb.index_select(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), [0])
