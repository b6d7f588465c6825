"""What every other package builds on: errors, types, random keys, the internal record and the graph's arrays."""
