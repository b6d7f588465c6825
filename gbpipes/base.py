"""The names that GraphBolt programs import from ``graphbolt.base``. All are in `gbpipes` itself too."""

from gbpipes.batch.subgraph import CSCFormatBase, expand_indptr
from gbpipes.core.keys import seed
from gbpipes.core.types import (
    CANONICAL_ETYPE_DELIMITER,
    ORIGINAL_EDGE_ID,
    etype_str_to_tuple,
    etype_tuple_to_str,
    seed_type_str_to_ntypes,
)
from gbpipes.interop.tensors import index_select, indptr_edge_ids, isin
from gbpipes.pipes.buffering import Bufferer, EndMarker, FutureWaiter, Waiter
from gbpipes.pipes.copy_to import CopyTo

__all__ = [
    "CANONICAL_ETYPE_DELIMITER",
    "ORIGINAL_EDGE_ID",
    "Bufferer",
    "CSCFormatBase",
    "CopyTo",
    "EndMarker",
    "FutureWaiter",
    "Waiter",
    "etype_str_to_tuple",
    "etype_tuple_to_str",
    "expand_indptr",
    "index_select",
    "indptr_edge_ids",
    "isin",
    "seed",
    "seed_type_str_to_ntypes",
]
