"""The base pipe, its stages, and the loader."""
