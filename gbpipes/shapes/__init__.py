"""Padding and packing, as plain functions."""
