"""The public names that GraphBolt programs import from ``graphbolt.internal``. Its `read_edges` is not gbpipes' own."""

from gbpipes.batch.compaction import compact_csc_format, unique_and_compact, unique_and_compact_csc_formats
from gbpipes.interop.graphbolt_utils import read_edges

__all__ = ["compact_csc_format", "read_edges", "unique_and_compact", "unique_and_compact_csc_formats"]
