"""The modules that stored pickles name, and where their classes are defined.

Each old path is an alias in ``sys.modules``. Data classes also keep it as their ``__module__``, because
``torch.load(weights_only=True)`` allows a class by that name.
"""

from __future__ import annotations

import importlib
import sys
import types

_MOVED = {
    "_errors": ("core.errors", ["GBWarning"]),
    "batch.graph_batch": ("packing.graph_batch", ["GraphBatch"]),
    "batch.graph_columns": ("packing.graph_columns", ["Columns", "Field"]),
    "batch.graph_levels": ("packing.graph_levels", []),
    "batch.graph_set": ("packing.graph_set", ["GraphSet"]),
    "datasets.folder": ("storage.folder", []),
    "graph.schema": ("core.schema", []),
    "shapes.flat": ("batch.flat", ["FlatBatch"]),
    "shapes.options": ("packing.options", ["FixedSizeOptions", "FixedSizeStrategy", "OverSizeStrategy", "_Default"]),
    "shapes.sizes": ("padding.sizes", ["FixedSizes"]),
    "shapes.stats": ("padding.stats", ["PaddingStats"]),
}

sys.modules["gbpipes.shapes"] = types.ModuleType("gbpipes.shapes")
for old, (new, classes) in _MOVED.items():
    module = sys.modules[f"gbpipes.{old}"] = importlib.import_module(f"gbpipes.{new}")
    for name in classes:
        getattr(module, name).__module__ = f"gbpipes.{old}"
