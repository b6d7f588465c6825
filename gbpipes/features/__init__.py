"""Feature stores and caches."""
