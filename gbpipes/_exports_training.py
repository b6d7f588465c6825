from gbpipes.shapes.dense import dense_adjacency
from gbpipes.shapes.flat import FlatBatch
from gbpipes.training.inference import layerwise_inference
from gbpipes.training.losses import (
    masked_binary_cross_entropy_with_logits,
    masked_cross_entropy,
    masked_l1_loss,
    masked_loss,
    masked_mse_loss,
)
from gbpipes.training.reductions import MaskedBatchNorm, masked_mean, masked_pool

__all__ = [
    "FlatBatch",
    "MaskedBatchNorm",
    "dense_adjacency",
    "layerwise_inference",
    "masked_binary_cross_entropy_with_logits",
    "masked_cross_entropy",
    "masked_l1_loss",
    "masked_loss",
    "masked_mean",
    "masked_mse_loss",
    "masked_pool",
]
