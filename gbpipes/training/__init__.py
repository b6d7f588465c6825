"""Masked operations, step capture and inference."""
