"""The datasets that DGL publishes in GraphBolt's layout."""

from __future__ import annotations

import re
from pathlib import Path
from typing import ClassVar

from gbpipes.core.errors import BadValueError, UnknownNameError, as_path, describe
from gbpipes.datasets.ondisk import OnDiskDataset
from gbpipes.storage.drafts import locked, new_draft
from gbpipes.storage.folder import BadFileError, PathLike

_URL = "https://data.dgl.ai/dataset/graphbolt/"
_ACCELERATED_URL = "https://dgl-data.s3-accelerate.amazonaws.com/dataset/graphbolt/"  # where DGL asks for _LARGE
_NAMES = (
    *("cora", "ogbn-arxiv", "ogbn-products", "ogbn-mag", "ogbl-citation2", "ogbn-papers100M", "ogb-lsc-mag240m"),
    *("igb-hom", "igb-hom-tiny", "igb-hom-small", "igb-hom-medium", "igb-hom-large"),
    *("igb-het-tiny", "igb-het-small", "igb-het-medium"),
)
_LARGE = ("ogbn-papers100M", "ogb-lsc-mag240m", "igb-hom", "igb-hom-medium", "igb-hom-large", "igb-het-medium")


class BuiltinDataset(OnDiskDataset):
    """One of DGL's published datasets, opened from ``root`` and downloaded if it is not there. Then call `load`.

    The folder is ``root/name-seeds``, or ``root/name`` if only that exists. A download shows its progress and
    resumes where it was cut off, and the folder appears only once it is whole.

    Args:
        name: ``cora``, ``ogbn-arxiv``, ``ogbn-products``, ``ogbn-mag``, ``ogbl-citation2``, ``ogbn-papers100M``,
            ``ogb-lsc-mag240m``, ``igb-hom``, ``igb-hom-{tiny,small,medium,large}`` or ``igb-het-{tiny,small,medium}``.
        root: The folder that holds datasets.
        base_url: A mirror of DGL's server, to which ``<name>-seeds.zip`` is added.
        sha256: The archive's checksum, to check a download against.
    """

    _base_url: ClassVar[str] = _URL
    _accelerated_url: ClassVar[str] = _ACCELERATED_URL
    _all_datasets: ClassVar[list[str]] = [*_NAMES]

    def __init__(
        self, name: str, root: PathLike = "datasets", *, base_url: str | None = None, sha256: str | None = None
    ) -> None:
        if not isinstance(name, str) or not name:
            raise BadValueError(f"name must be a dataset's name, such as 'cora', but is {describe(name)}.")
        if base_url is not None and not _is_like(base_url, r"(https?://[^/\s]|file:///)\S*"):
            raise BadValueError(f"base_url must be a URL such as 'https://host/folder', but is {describe(base_url)}.")
        if sha256 is not None and not _is_like(sha256, "[0-9a-f]{64}"):
            raise BadValueError(f"sha256 must be a string of 64 hexadecimal digits, but is {describe(sha256)}.")
        parent = as_path("root", root)
        if parent.is_file():
            raise NotADirectoryError(f"root must be a folder to hold datasets, but {parent} is a file.")
        final_name = name if "seeds" in name else name + "-seeds"
        folder = next((parent / each for each in (final_name, name) if (parent / each).exists()), None)
        if folder is None:
            if not {name, final_name, name.removesuffix("-seeds")} & set(self._all_datasets):
                raise UnknownNameError(
                    f"There is no folder {parent / name}, and {name!r} is none of {', '.join(self._all_datasets)}."
                )
            folder = parent / final_name
            parent.mkdir(parents=True, exist_ok=True)
            with locked(folder):
                if not folder.exists():  # or else another process has fetched it meanwhile
                    _fetch(f"{(base_url or self._url_of(name)).rstrip('/')}/{final_name}.zip", folder, sha256)
        super().__init__(folder, force_preprocess=False)

    def _url_of(self, name: str) -> str:
        """The base URL for a dataset. If a subclass overrides only ``_base_url``, large datasets use that too."""
        one_mirror = self._base_url != _URL and self._accelerated_url == _ACCELERATED_URL
        return self._accelerated_url if name.removesuffix("-seeds") in _LARGE and not one_mirror else self._base_url


def _is_like(value: object, pattern: str) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value, re.IGNORECASE) is not None


def _fetch(url: str, folder: Path, sha256: str | None) -> None:
    from gbpipes.datasets.download import check_sha256, download, unpack

    # The two names tell the user's archive, which is never deleted, from one that this or an earlier call fetched.
    given, fetched = folder.with_name(folder.name + ".zip"), folder.with_name(folder.name + ".zip.fetched")
    archive = given if given.exists() else fetched
    if not archive.exists():
        download(url, fetched, given)
    with new_draft(folder) as draft:
        try:
            if sha256 is not None:
                check_sha256(archive, sha256)
            unpack(archive, draft)
            if not (draft / folder.name).is_dir():
                raise BadFileError(f"{archive} holds no folder {folder.name!r}.")
        except BadFileError as error:
            if archive == given:
                raise BadFileError(f"{error} Delete it, and it is downloaded again.") from error
            fetched.unlink()
            raise BadFileError(f"{error} It came from {url}, and was deleted. Check that URL and try again.") from error
        if not folder.exists():
            (draft / folder.name).rename(folder)
    fetched.unlink(missing_ok=True)
