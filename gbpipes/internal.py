"""The public names that GraphBolt programs import from ``graphbolt.internal``. All are in `gbpipes` itself too."""

from gbpipes.batch.compaction import compact_csc_format, unique_and_compact, unique_and_compact_csc_formats

__all__ = ["compact_csc_format", "unique_and_compact", "unique_and_compact_csc_formats"]
