"""What every feature and feature store offers. Subclass these to read from storage of your own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gbpipes.core.errors import UnknownNameError
from gbpipes.features.background import read_in_background


class FeatureKey(NamedTuple):
    """The key of a feature in a store. It equals the plain tuple of its fields."""

    domain: str
    """``"node"``, ``"edge"`` or ``"graph"``."""
    type: str | None
    """The node or edge type, or ``None`` in an untyped graph."""
    name: str


def is_built_in(value: object) -> bool:
    """Whether the class of ``value`` is gbpipes' own, and not a user's subclass that may keep state."""
    return type(value).__module__.startswith("gbpipes.")


class Feature:
    """A table with one row for each ID. A subclass needs only `read` to work in a pipe."""

    def read(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows at ``ids``, in their order and on their device, or the whole table."""
        raise _not_implemented(self, "read")

    def read_async(self, ids: torch.Tensor) -> Iterator[Any]:
        """Start to read. This yields `read_async_num_stages` times; ``wait()`` on the last value gives the rows."""
        yield read_in_background(self.read, ids, now=not self._thread_safe)

    def read_async_num_stages(self, ids_device: torch.device) -> int:
        """How many times `read_async` yields for IDs on this device."""
        return 1

    def size(self) -> torch.Size:
        """The shape of one row."""
        raise _not_implemented(self, "size")

    def count(self) -> int:
        """The number of rows."""
        raise _not_implemented(self, "count")

    def update(self, value: torch.Tensor, ids: torch.Tensor | None = None) -> None:
        """Overwrite the rows at ``ids``, or replace the whole table."""
        raise _not_implemented(self, "update")

    def metadata(self) -> dict[str, Any]:
        """Whatever was noted about this feature."""
        return {}

    @property
    def _thread_safe(self) -> bool:
        """Whether `read` may run on several threads at once, and out of batch order."""
        return False

    @property
    def _requires_grad(self) -> bool:
        return False


def requires_grad(feature: object) -> bool:
    """Whether a feature's table requires gradients, so that an optimiser may change it between two reads."""
    return isinstance(feature, Feature) and feature._requires_grad


class FeatureStore:
    """Features by ``(domain, type_name, feature_name)``.

    A subclass defines ``__getitem__``, on which the other methods rest, or just `read`.
    """

    def __getitem__(self, feature_key: tuple[str, str | None, str]) -> Feature:
        raise _not_implemented(self, "__getitem__")

    def __setitem__(self, feature_key: tuple[str, str | None, str], feature: Feature) -> None:
        raise _not_implemented(self, "__setitem__")

    def __contains__(self, feature_key: tuple[str, str | None, str]) -> bool:
        return feature_key in self.keys()

    def keys(self) -> list[Any]:
        """The ``(domain, type_name, feature_name)`` of every feature."""
        raise _not_implemented(self, "keys")

    def read(
        self, domain: str, type_name: str | None, feature_name: str, ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A feature's rows at ``ids``, or its whole table."""
        return self[domain, type_name, feature_name].read(ids)

    def size(self, domain: str, type_name: str | None, feature_name: str) -> torch.Size:
        """The shape of one of a feature's rows."""
        return self[domain, type_name, feature_name].size()

    def count(self, domain: str, type_name: str | None, feature_name: str) -> int:
        """A feature's number of rows."""
        return self[domain, type_name, feature_name].count()

    def metadata(self, domain: str, type_name: str | None, feature_name: str) -> dict[str, Any]:
        """Whatever was noted about a feature."""
        return self[domain, type_name, feature_name].metadata()

    def update(
        self,
        domain: str,
        type_name: str | None,
        feature_name: str,
        value: torch.Tensor,
        ids: torch.Tensor | None = None,
    ) -> None:
        """Overwrite a feature's rows at ``ids``, or replace its whole table."""
        self[domain, type_name, feature_name].update(value, ids)

    def _thread_safe(self, feature_key: tuple[str, str | None, str]) -> bool:
        """Whether this feature may be read on several threads at once, and out of batch order."""
        return False


def unknown_feature(feature_key: Any, known: list[Any]) -> UnknownNameError:
    """The error for a key that a store lacks."""
    held = ", ".join(str(tuple(key)) for key in known[:20]) + (", ..." if len(known) > 20 else "")
    return UnknownNameError(
        f"The feature store has no {feature_key!r}. Its keys, as (domain, type, name), are: {held or 'none'}."
    )


def _not_implemented(owner: object, method: str) -> NotImplementedError:
    return NotImplementedError(f"{type(owner).__name__} does not define {method}().")
