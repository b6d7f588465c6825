"""`FixedSizes` by axis and type: the padded lengths, which are called *slots*, and the most real entries."""

from __future__ import annotations

from typing import NamedTuple

from gbpipes.core.errors import BadValueError, check_fits_memory
from gbpipes.core.sample import INPUT_NODES, SEEDS, Axes, Axis
from gbpipes.core.types import TypeName, of_type, to_typed
from gbpipes.padding.sizes import FixedSizes, grown, resized


class Overflow(NamedTuple):
    """An axis and type along which a batch has ``found`` entries, where at most ``most`` fit."""

    axis: Axis
    key: TypeName
    found: int
    most: int


class Capacity:
    """The slots of a padded sample, and how many of them may be real.

    Args:
        sizes: The fixed sizes.
        node_seeds: Whether the seeds are nodes. They then get as many slots as the last layer has columns.

    Attributes:
        slots: The padded length of each axis.
        most: The most real entries along each. Nodes keep one slot for padding edges to end on.
    """

    def __init__(self, sizes: FixedSizes, node_seeds: bool) -> None:
        self.sizes, self.node_seeds, self.slots = sizes, node_seeds, sizes.axes()
        if sizes.nodes and node_seeds:
            columns = to_typed(sizes.nodes[-1])
            self.slots[SEEDS] = {key: columns[key] for key in self.slots.get(SEEDS, columns) if key in columns}
        elif sizes.seeds is None:
            raise BadValueError("These batches have links as seeds, or no layers, so the FixedSizes need seeds.")
        self.most = {
            axis: {key: size - axis.startswith("nodes") for key, size in counts.items()}
            for axis, counts in self.slots.items()
        }
        if sizes.seeds is not None:
            self.most[SEEDS] = {key: min(most, to_typed(sizes.seeds)[key]) for key, most in self.most[SEEDS].items()}
        self.totals, self.id_bytes = totals(self.slots), id_bytes(self.slots)

    def overflows(self, lengths: Axes) -> list[Overflow]:
        """Wherever a sample of these lengths is too large."""
        if lengths.keys() != self.slots.keys():
            raise BadValueError(
                f"The fixed sizes have the axes {list(self.slots)}, but the batch has {list(lengths)}. "
                "They are another pipe's."
            )
        found = []
        for axis, counts in lengths.items():
            most = self.most[axis]
            for key, count in counts.items():
                if key not in most:
                    raise BadValueError(
                        f"The batch has {axis}{of_type(key)}, but there the fixed sizes have the types {list(most)}. "
                        "Calibration sees only the first batches of a source that cannot be indexed. Pass a "
                        "FixedSizes with a size for every type."
                    )
                if count > most[key]:
                    found.append(Overflow(axis, key, count, most[key]))
        return found

    def grown_to_fit(self, lengths: Axes) -> Capacity:
        """All sizes times the least power of 1.25 that holds a sample. A size of 0 that is too small counts as 1."""
        sizes = self.sizes
        if any(over.most == 0 and not over.axis.startswith("nodes") for over in self.overflows(lengths)):
            sizes = resized(sizes, lambda size: max(size, 1))
        steps = 0
        while (capacity := Capacity(grown(sizes, steps), self.node_seeds)).overflows(lengths):
            steps += 1
        return capacity

    def usage(self, lengths: Axes) -> dict[str, int]:
        """What a padded sample of these lengths adds to `PaddingStats`."""
        (nodes, edges), (node_slots, edge_slots) = totals(lengths), self.totals
        return {
            "batches": 1,
            "real_nodes": nodes,
            "real_edges": edges,
            "node_slots": node_slots,
            "edge_slots": edge_slots,
        }


def totals(lengths: Axes) -> tuple[int, int]:
    """The outermost layer's nodes, and all layers' edges."""
    edges = 0
    for axis, counts in lengths.items():
        if axis.startswith("edges"):
            edges += sum(counts.values())
    return sum(lengths.get(INPUT_NODES, {}).values()), edges


def id_bytes(slots: Axes) -> int:
    """At least how much memory the IDs and masks of a padded batch take."""
    return sum(9 * sum(counts.values()) for counts in slots.values())


def check_sizes_fit_memory(num_bytes: int) -> None:
    """Refuse sizes that cannot be allocated."""
    check_fits_memory(num_bytes, "One batch of these fixed sizes", "Use sizes='auto', or smaller batches or fanouts.")
