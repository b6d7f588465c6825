"""The enums of GraphBolt's ``metadata.yaml``, which need no pydantic."""

from __future__ import annotations

from enum import Enum


class _Word(str, Enum):
    def __repr__(self) -> str:
        return repr(self.value)


class OnDiskFeatureDataFormat(_Word):
    """How an array is stored."""

    TORCH = "torch"
    NUMPY = "numpy"


class OnDiskFeatureDataDomain(_Word):
    """What a feature has rows for."""

    NODE = "node"
    EDGE = "edge"
    GRAPH = "graph"


class OnDiskGraphTopologyType(_Word):
    """How a graph is stored."""

    FUSED_CSC_SAMPLING = "FusedCSCSamplingGraph"


for _enum in _Word.__subclasses__():
    _enum.__module__ = "gbpipes.datasets.ondisk_schema"  # as stored pickles name them
