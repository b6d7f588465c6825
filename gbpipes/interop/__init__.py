"""Adapters for DGL, PyG, SciPy, OGB and torchdata, each imported on first use."""
