"""Hops, compaction, negatives and edge exclusion, as plain functions."""
