"""The work behind `from_tables`. These modules import PyArrow, so `from_tables` imports them on first use."""

import gbpipes.datasets.readers  # noqa: F401 (imports PyArrow, with a clear error if it does not load)
