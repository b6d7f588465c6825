from gbpipes.pipes.walks import RandomWalkNeighborSampler, RandomWalkSampler

__all__ = ["RandomWalkNeighborSampler", "RandomWalkSampler"]
