"""The records of GraphBolt's ``metadata.yaml``. They check their fields when they are built."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from typing import Any, ClassVar

from gbpipes.core.errors import BadValueError, check_choice, check_int, describe

_REQUIRED: Any = object()
_Reader = Callable[[str, Any], Any]


class _Word(str, Enum):
    def __repr__(self) -> str:
        return repr(self.value)


class OnDiskFeatureDataFormat(_Word):
    """How an array is stored."""

    TORCH = "torch"
    NUMPY = "numpy"


class OnDiskFeatureDataDomain(_Word):
    """What a feature has rows for."""

    NODE = "node"
    EDGE = "edge"
    GRAPH = "graph"


class OnDiskGraphTopologyType(_Word):
    """How a graph is stored."""

    FUSED_CSC_SAMPLING = "FusedCSCSamplingGraph"


def _text(where: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise BadValueError(f"{where} must be a string, but is {describe(value)}. In YAML, put it in quotes.")
    return os.fspath(value)


def _flag(where: str, value: Any) -> bool:
    words = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
    if str(value).lower() not in words:
        raise BadValueError(f"{where} must be true or false, but is {describe(value)}.")
    return words[str(value).lower()]


def _count(where: str, value: Any) -> int:
    if not isinstance(value, int):
        raise BadValueError(f"{where} must be a whole number, but is {describe(value)}.")
    return check_int(where, value, 0)


def _list_of(read: _Reader) -> _Reader:
    def read_list(where: str, value: Any) -> list[Any]:
        if not isinstance(value, (list, tuple)):
            raise BadValueError(f"{where} must be a list, but is {describe(value)}. In YAML, start entries with '-'.")
        return [read(f"{where}[{i}]", item) for i, item in enumerate(value)]

    return read_list


class _Record:
    """Built by keyword. ``_fields`` gives each field's reader and default; ``None`` stands for the default."""

    _fields: ClassVar[dict[str, tuple[_Reader, Any]]]
    extra_fields: dict[str, Any]
    """The keywords that are no field."""

    def __init__(self, **values: Any) -> None:
        self._fill(type(self).__name__, values)

    def _fill(self, where: str, values: dict[str, Any]) -> None:
        for name, (read, default) in self._fields.items():
            value = values.pop(name, None)
            value = default if value is None else value
            if value is _REQUIRED:
                raise BadValueError(f"{where} needs the key {name!r}.")
            place = where + name if where.endswith(" ") else f"{where}.{name}"
            setattr(self, name, None if value is None else read(place, value))
        self.extra_fields = {**(values.pop("extra_fields", None) or {}), **values}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def read_record(cls: Any, where: str, value: Any) -> Any:
    """The record or enum member of class ``cls`` for YAML data. ``where`` names the data in errors."""
    if issubclass(cls, _Word):
        return cls(check_choice(where, value, tuple(member.value for member in cls)))
    if isinstance(value, cls):
        return value
    if not isinstance(value, Mapping):
        raise BadValueError(f"{where} must have the keys {list(cls._fields)}, but is {describe(value)}.")
    record = cls.__new__(cls)
    record._fill(where, dict(value))
    return record


class OnDiskTVTSetData(_Record):
    """One column of a training, validation or test set: ``format``, ``path``, and maybe ``name`` and ``in_memory``."""

    name: str | None
    format: OnDiskFeatureDataFormat
    in_memory: bool
    path: str
    _fields: ClassVar = {
        "name": (_text, None),
        "format": (partial(read_record, OnDiskFeatureDataFormat), _REQUIRED),
        "in_memory": (_flag, True),
        "path": (_text, _REQUIRED),
    }


class OnDiskTVTSet(_Record):
    """The columns (``data``) of a training, validation or test set, for one ``type`` if the graph is typed."""

    type: str | None
    data: list[OnDiskTVTSetData]
    _fields: ClassVar = {"type": (_text, None), "data": (_list_of(partial(read_record, OnDiskTVTSetData)), _REQUIRED)}


class OnDiskFeatureData(_Record):
    """A feature's ``domain``, ``name``, ``format`` and ``path``, and maybe its ``type`` and ``in_memory``.

    >>> OnDiskFeatureData(domain="node", name="x", format="numpy", path="x.npy", unit="metres").extra_fields
    {'unit': 'metres'}
    """

    domain: OnDiskFeatureDataDomain
    type: str | None
    name: str
    format: OnDiskFeatureDataFormat
    in_memory: bool
    path: str
    _fields: ClassVar = {
        "domain": (partial(read_record, OnDiskFeatureDataDomain), _REQUIRED),
        "type": (_text, None),
        **OnDiskTVTSetData._fields,
        "name": (_text, _REQUIRED),
    }


class OnDiskGraphTopology(_Record):
    """The ``type`` and ``path`` of a stored graph."""

    type: OnDiskGraphTopologyType
    path: str
    _fields: ClassVar = {"type": (partial(read_record, OnDiskGraphTopologyType), _REQUIRED), "path": (_text, _REQUIRED)}


class OnDiskTaskData(_Record):
    """A task's ``train_set``, ``validation_set`` and ``test_set``. Other keywords become its metadata."""

    train_set: list[OnDiskTVTSet]
    validation_set: list[OnDiskTVTSet]
    test_set: list[OnDiskTVTSet]
    _fields: ClassVar = dict.fromkeys(
        ("train_set", "validation_set", "test_set"), (_list_of(partial(read_record, OnDiskTVTSet)), ())
    )


class OnDiskMetaData(_Record):
    """A preprocessed dataset: its ``dataset_name``, ``graph_topology``, ``feature_data`` and ``tasks``."""

    dataset_name: str | None
    graph_topology: OnDiskGraphTopology | None
    feature_data: list[OnDiskFeatureData]
    tasks: list[OnDiskTaskData]
    _fields: ClassVar = {
        "dataset_name": (_text, None),
        "graph_topology": (partial(read_record, OnDiskGraphTopology), None),
        "feature_data": (_list_of(partial(read_record, OnDiskFeatureData)), ()),
        "tasks": (_list_of(partial(read_record, OnDiskTaskData)), ()),
    }


def set_columns(meta: OnDiskMetaData) -> list[OnDiskTVTSetData]:
    """Every column of every task's training, validation and test sets."""
    parts = [part for task in meta.tasks for part in task.train_set + task.validation_set + task.test_set]
    return [column for part in parts for column in part.data]


class RawNodes(_Record):
    """An entry of ``graph.nodes``."""

    type: str | None
    num: int
    _fields: ClassVar = {"type": (_text, None), "num": (_count, _REQUIRED)}


class RawEdges(_Record):
    """An entry of ``graph.edges``."""

    type: str | None
    format: str
    path: str
    _fields: ClassVar = {
        "type": (_text, None),
        "format": (lambda where, value: check_choice(where, value, ("csv", "numpy")), _REQUIRED),
        "path": (_text, _REQUIRED),
    }


class RawGraph(_Record):
    """The ``graph`` of a dataset that is yet to be preprocessed."""

    nodes: list[RawNodes]
    edges: list[RawEdges]
    feature_data: list[OnDiskFeatureData]
    _fields: ClassVar = {
        "nodes": (_list_of(partial(read_record, RawNodes)), _REQUIRED),
        "edges": (_list_of(partial(read_record, RawEdges)), _REQUIRED),
        "feature_data": (_list_of(partial(read_record, OnDiskFeatureData)), ()),
    }
