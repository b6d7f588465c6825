"""File formats and generated data."""
