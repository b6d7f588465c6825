from gbpipes.features.gpu_cache import GPUCache, GPUCachedFeature, GPUFeatureCache, gpu_cached_feature
from gbpipes.training.capture import capture

__all__ = ["GPUCache", "GPUCachedFeature", "GPUFeatureCache", "capture", "gpu_cached_feature"]
