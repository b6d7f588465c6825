"""The records of GraphBolt's ``metadata.yaml``, as pydantic models. Import it late: pydantic is slow to load."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from gbpipes.core.errors import BadValueError, describe
from gbpipes.datasets.ondisk_enums import OnDiskFeatureDataDomain, OnDiskFeatureDataFormat, OnDiskGraphTopologyType

_R = TypeVar("_R", bound="_Record")
_Text = Annotated[str, pydantic.BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
_EXPECTED = {
    "string": "a string (in YAML, put it in quotes)",
    "bool": "true or false",
    "int": "a whole number",
    "greater": "at least 0",
    "list": "a list (in YAML, start entries with '-')",
    "model": "a dict of keys and values",
}


class SchemaError(pydantic.ValidationError, BadValueError):  # type: ignore[misc]
    """pydantic's ``ValidationError``, whose text names each mistake by its path in the YAML."""

    def __str__(self) -> str:
        return " ".join(map(self._sentence, self.errors()))

    def _sentence(self, error: Any) -> str:
        missing = error["type"] == "missing"
        path = "".join(
            f"[{key}]" if isinstance(key, int) else f".{key}" for key in error["loc"][: -1 if missing else None]
        )
        where = self.title + (path.removeprefix(".") if self.title.endswith(" ") else path)
        if missing:
            return f"{where} needs the key {error['loc'][-1]!r}."
        choices = error.get("ctx", {}).get("expected")
        expected = f"one of {choices}" if choices else _EXPECTED.get(error["type"].split("_")[0])
        return (
            f"{where} must be {expected}, but is {describe(error['input'])}."
            if expected
            else f"{where}: {error['msg']}."
        )


class _Record(pydantic.BaseModel):
    """Built by keyword, where ``None`` stands for a field's default."""

    model_config = pydantic.ConfigDict(extra="allow", defer_build=True)

    extra_fields: dict[Any, Any] = {}
    """The keywords that are no field."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise _located(error, type(self).__name__) from None

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # nested records are validated without it

    @pydantic.model_validator(mode="before")
    @classmethod
    def _gather_extra_fields(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        known = {key: value for key, value in values.items() if key in cls.model_fields and value is not None}
        extra = {key: value for key, value in values.items() if key not in cls.model_fields}
        given = known.get("extra_fields", {})  # pydantic refuses one that is no mapping
        return {**known, "extra_fields": {**given, **extra} if isinstance(given, Mapping) else given}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the attributes by name, so that it does not depend on pydantic's version."""
        return dict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pydantic.BaseModel.__getstate__(self.model_construct(**state)))


def _located(error: pydantic.ValidationError, where: str) -> Exception:
    return SchemaError.from_exception_data(where, error.errors())  # type: ignore[arg-type]


def read_record(cls: type[_R], where: str, data: Any) -> _R:
    """The record of class ``cls`` for YAML data. ``where`` names the data in errors."""
    try:
        return cls.model_validate(data)
    except pydantic.ValidationError as error:
        raise _located(error, where) from None


class OnDiskTVTSetData(_Record):
    """One column of a training, validation or test set: ``format``, ``path``, and maybe ``name`` and ``in_memory``."""

    name: _Text | None = None
    format: OnDiskFeatureDataFormat
    in_memory: bool = True
    path: _Text


class OnDiskTVTSet(_Record):
    """The columns (``data``) of a training, validation or test set, for one ``type`` if the graph is typed."""

    type: _Text | None = None
    data: list[OnDiskTVTSetData]


class OnDiskFeatureData(_Record):
    """A feature's ``domain``, ``name``, ``format`` and ``path``, and maybe its ``type`` and ``in_memory``.

    >>> OnDiskFeatureData(domain="node", name="x", format="numpy", path="x.npy", unit="metres").extra_fields
    {'unit': 'metres'}
    """

    domain: OnDiskFeatureDataDomain
    type: _Text | None = None
    name: _Text
    format: OnDiskFeatureDataFormat
    in_memory: bool = True
    path: _Text


class OnDiskGraphTopology(_Record):
    """The ``type`` and ``path`` of a stored graph."""

    type: OnDiskGraphTopologyType
    path: _Text


class OnDiskTaskData(_Record):
    """A task's ``train_set``, ``validation_set`` and ``test_set``. Other keywords become its metadata."""

    train_set: list[OnDiskTVTSet] = []
    validation_set: list[OnDiskTVTSet] = []
    test_set: list[OnDiskTVTSet] = []


class OnDiskMetaData(_Record):
    """A preprocessed dataset: its ``dataset_name``, ``graph_topology``, ``feature_data`` and ``tasks``."""

    dataset_name: _Text | None = None
    graph_topology: OnDiskGraphTopology | None = None
    feature_data: list[OnDiskFeatureData] = []
    tasks: list[OnDiskTaskData] = []


def set_columns(meta: OnDiskMetaData) -> list[OnDiskTVTSetData]:
    """Every column of every task's training, validation and test sets."""
    parts = [part for task in meta.tasks for part in task.train_set + task.validation_set + task.test_set]
    return [column for part in parts for column in part.data]


class RawNodes(_Record):
    """An entry of ``graph.nodes``."""

    type: _Text | None = None
    num: int = pydantic.Field(strict=True, ge=0)


class RawEdges(_Record):
    """An entry of ``graph.edges``."""

    type: _Text | None = None
    format: Literal["csv", "numpy"]
    path: _Text


class RawGraph(_Record):
    """The ``graph`` of a dataset that is yet to be preprocessed."""

    nodes: list[RawNodes]
    edges: list[RawEdges]
    feature_data: list[OnDiskFeatureData] = []
