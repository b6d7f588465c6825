"""Many small graphs: storing, batching, padding and packing them."""
