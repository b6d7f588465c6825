"""Parsers for files of edges and nodes. They import PyArrow, so the public modules import them on first use."""

import os
import sys

from gbpipes.core.errors import import_pyarrow
from gbpipes.storage.mapping import private_memory_is_capped

# Arrow's own allocator reserves a gigabyte at once, which a cap on private memory counts although it is never
# touched. Arrow chooses its allocator once, as it is imported.
if private_memory_is_capped() and "pyarrow" not in sys.modules and "ARROW_DEFAULT_MEMORY_POOL" not in os.environ:
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    try:
        import_pyarrow().default_memory_pool()
    finally:
        del os.environ["ARROW_DEFAULT_MEMORY_POOL"]
else:
    import_pyarrow()
