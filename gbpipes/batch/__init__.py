"""The batches that a pipe yields, and the item sets that they start from."""
