"""GraphBolt kept its concrete classes in ``graphbolt.impl``. Here that is another way to `gbpipes`' own names."""

from typing import Any

from gbpipes.impl import sampled_subgraph_impl as sampled_subgraph_impl


def __getattr__(name: str) -> Any:
    import gbpipes

    value = None if name.startswith("_") else getattr(gbpipes, name, None)
    if not callable(value):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return value
