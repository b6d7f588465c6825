"""Giving sampled batches one shape."""
