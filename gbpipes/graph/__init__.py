"""The fused CSC graph and its builders."""
