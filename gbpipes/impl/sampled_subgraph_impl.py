"""Where GraphBolt kept `SampledSubgraphImpl`."""

from gbpipes.batch.subgraph import SampledSubgraphImpl

__all__ = ["SampledSubgraphImpl"]
