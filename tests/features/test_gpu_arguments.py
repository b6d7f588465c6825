"""Mistakes with the GPU's cache that are caught before a GPU is needed."""

import pytest
import torch

import gbpipes as gb

FEATURE = gb.TorchBasedFeature(torch.eye(3))
MISTAKES = [
    (gb.GPUFeatureCache, (5, torch.float32), TypeError, "cache_shape must be a tuple"),
    (gb.GPUFeatureCache, ((), torch.float32), TypeError, "cache_shape must be a tuple"),
    (gb.GPUFeatureCache, ((-1, 2), torch.float32), ValueError, "at least 0"),
    (gb.GPUFeatureCache, ((1.5, 2), torch.float32), TypeError, "integer"),
    (gb.GPUFeatureCache, ((2**62, 2**62), torch.float32), MemoryError, "smaller"),
    (gb.GPUFeatureCache, ((2**62, 0), torch.float32), MemoryError, "smaller"),
    (gb.GPUCache, ((3, 2), "float32"), TypeError, "torch dtype"),
    (gb.GPUCachedFeature, (FEATURE,), TypeError, "exactly one"),
    (gb.GPUCachedFeature, (torch.eye(3), 2), TypeError, "TorchBasedFeature"),
    (gb.GPUCachedFeature, (FEATURE, -1), ValueError, "at least 0"),
    (gb.GPUCachedFeature, (FEATURE, True), TypeError, "integer"),
    (gb.GPUCachedFeature, (FEATURE, gb.CPUFeatureCache((2, 3), torch.float32)), TypeError, "GPUFeatureCache or"),
    (gb.gpu_cached_feature, (None, 100), TypeError, "gb.Feature"),
    (gb.gpu_cached_feature, ({}, 100), ValueError, "one or more"),
    (gb.gpu_cached_feature, (FEATURE, 1e6), TypeError, "integer"),
    (gb.gpu_cached_feature, (FEATURE, -1), ValueError, "at least 0"),
]


@pytest.mark.parametrize(("build", "arguments", "error", "message"), MISTAKES)
def test_bad_arguments_are_refused(build, arguments, error, message):
    with pytest.raises(error, match=message):
        build(*arguments)


def test_the_lack_of_a_gpu_is_explained(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs a CUDA GPU"):
        gb.gpu_cached_feature(FEATURE, 100)
