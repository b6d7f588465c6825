"""Calls that all ranks of a job make together, on which sharded graphs and features rest."""
