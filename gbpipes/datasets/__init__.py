"""Datasets: reading graphs, features and labels from files, storing them, and splitting them."""
