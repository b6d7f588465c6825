"""The records that flow through a pipe, and the item sets that they start from."""
