"""The general helpers that GraphBolt exports. They are kept for its programs, and gbpipes itself uses none."""

from __future__ import annotations

import gzip
import hashlib
import os
import platform
import shutil
import tarfile
import urllib.parse
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gbpipes.core.errors import (
    BadTypeError,
    BadValueError,
    GBWarning,
    as_path,
    check_choice,
    check_flag,
    check_int,
    describe,
)
from gbpipes.core.progress import Progress
from gbpipes.datasets import download as downloads
from gbpipes.datasets.ondisk_sources import file_digest
from gbpipes.storage.folder import BadFileError
from gbpipes.storage.npy import map_npy

StrPath = str | os.PathLike[str]


def built_with_cuda() -> bool:
    """Whether torch was built with CUDA. gbpipes has no binary of its own."""
    return torch.version.cuda is not None


def is_wsl(v: str | None = None) -> bool:
    """Whether the kernel's release, or the release ``v``, is one of the Windows Subsystem for Linux."""
    if v is not None and not isinstance(v, str):
        raise BadTypeError(f"v must be a string or None, but is {describe(v)}.")
    return "microsoft" in (platform.release() if v is None else v).lower()


def gb_warning_format(message: Any, category: type[Warning], filename: str, lineno: int, line: Any = None) -> str:
    """`warnings.formatwarning`, but a `GBWarning` gets one line that names no file."""
    if issubclass(category, GBWarning):
        return f"GraphBolt Warning: {message}\n"
    return _format_warning(message, category, filename, lineno, line)


_format_warning = warnings.formatwarning  # programs assign gb_warning_format to that name


def is_listlike(data: Any) -> bool:
    """Whether ``data`` is a sequence other than a string."""
    return isinstance(data, Sequence) and not isinstance(data, str)


def recursive_apply(data: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``fn(leaf, *args, **kwargs)`` for each leaf of nested mappings and sequences, in dicts, tuples and lists."""
    if isinstance(data, Mapping):
        return {key: recursive_apply(value, fn, *args, **kwargs) for key, value in data.items()}
    if is_listlike(data):
        results = [recursive_apply(item, fn, *args, **kwargs) for item in data]
        return tuple(results) if isinstance(data, tuple) else results
    return _function(fn)(data, *args, **kwargs)


def recursive_apply_reduce_all(data: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Whether ``fn(leaf, *args, **kwargs)`` is true of every leaf."""
    if isinstance(data, Mapping) or is_listlike(data):
        items = data.values() if isinstance(data, Mapping) else data
        return all(recursive_apply_reduce_all(item, fn, *args, **kwargs) for item in items)
    return _function(fn)(data, *args, **kwargs)


def _function(fn: Any) -> Any:
    if not callable(fn):
        raise BadTypeError(f"fn must be a function, but is {describe(fn)}.")
    return fn


def get_attributes(_obj: Any) -> list[str]:
    """The names of an object's attributes and properties, without methods and names that start with ``__``."""
    return [name for name in dir(_obj) if _is_data(_obj, name)]


def get_nonproperty_attributes(_obj: Any) -> list[str]:
    """`get_attributes` without the properties, which are not evaluated."""
    plain = (name for name in dir(_obj) if not isinstance(getattr(type(_obj), name, None), property))
    return [name for name in plain if _is_data(_obj, name)]


def _is_data(holder: Any, name: str) -> bool:
    try:
        return not name.startswith("__") and not callable(getattr(holder, name, callable))
    except Exception:  # a property that has no value for this object, like a vector's ``H``, is still no method
        return True


def check_sha1(filename: StrPath, sha1_hash: str) -> bool:
    """Whether the file has this SHA-1, given in hexadecimal."""
    path = as_path("filename", filename)
    if not isinstance(sha1_hash, str):
        raise BadTypeError(f"sha1_hash must be a string, but is {describe(sha1_hash)}.")
    with Progress(f"Checking {path.name}", path.stat().st_size, "B", False) as bar:
        return file_digest(path, hashlib.sha1(), bar) == sha1_hash.lower()


def download(
    url: str,
    path: StrPath | None = None,
    overwrite: bool = True,
    sha1_hash: str | None = None,
    retries: int = 5,
    verify_ssl: bool = True,
    log: bool = True,
) -> str:
    """Fetch ``url``, going on from where an earlier call was cut off, and return the file's path.

    Args:
        url: The file's address.
        path: The file to write, or a folder that exists. By default it is the URL's last part, in the working folder.
        overwrite: If ``False``, a file that exists is kept, unless it lacks ``sha1_hash``.
        sha1_hash: The SHA-1 that the file must have. A download that lacks it is deleted.
        retries: How often to try again after a failure that brought no new byte.
        verify_ssl: Check the server's certificate.
        log: Show progress.
    """
    if not isinstance(url, str) or not urllib.parse.urlsplit(url).scheme:
        raise BadValueError(f"url must be an address such as 'https://host/file.zip', but is {describe(url)}.")
    target = Path() if path is None else as_path("path", path)
    if target.is_dir():
        name = urllib.parse.urlsplit(url).path.rpartition("/")[2]
        if not name:
            raise BadValueError(f"{url} does not end in a file's name. Give one as path.")
        target /= name
    if sha1_hash is not None and not isinstance(sha1_hash, str):  # before the download, not after it
        raise BadTypeError(f"sha1_hash must be a string or None, but is {describe(sha1_hash)}.")
    options = downloads.Options(
        check_int("retries", retries, 0), check_flag("verify_ssl", verify_ssl), check_flag("log", log)
    )
    if check_flag("overwrite", overwrite) or not target.exists() or (sha1_hash and not check_sha1(target, sha1_hash)):
        target.parent.mkdir(parents=True, exist_ok=True)
        fetched = target.with_name(f"{target.name}.fetched")
        downloads.download(url, fetched, target, options)
        if sha1_hash and not check_sha1(fetched, sha1_hash):
            fetched.unlink()
            raise BadFileError(f"The file at {url} does not have the SHA-1 {sha1_hash}. Check both, and try again.")
        fetched.replace(target)
    return str(target)


def extract_archive(file: StrPath, target_dir: StrPath, overwrite: bool = True) -> None:
    """Unpack a ``.zip``, ``.tar``, ``.tar.gz``, ``.tgz`` or ``.gz`` file of plain files into ``target_dir``.

    Without ``overwrite``, nothing is done if that folder exists.
    """
    archive, folder = as_path("file", file), as_path("target_dir", target_dir)
    if not check_flag("overwrite", overwrite) and folder.exists():
        return
    if not archive.name.endswith((".zip", ".tar", ".tgz", ".gz")):
        raise BadValueError(f"file must end in .zip, .tar, .tar.gz, .tgz or .gz, but is {archive}.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if archive.suffix == ".zip":
            downloads.unpack(archive, folder)
        elif archive.name.endswith((".tar", ".tar.gz", ".tgz")):
            with tarfile.open(archive) as members:
                members.extractall(folder, filter="data")
        else:
            with gzip.open(archive) as packed, open(folder / archive.stem, "wb") as plain:
                shutil.copyfileobj(packed, plain)
    except (tarfile.TarError, gzip.BadGzipFile, EOFError) as error:
        raise BadFileError(f"{archive} is not a whole archive whose files stay in their folder ({error}).") from error


def read_edges(dataset_dir: StrPath, edge_fmt: str, edge_path: StrPath) -> tuple[Any, Any]:
    """The sources and destinations, as NumPy arrays, in an edge file of an `OnDiskDataset`.

    ``edge_fmt`` is ``"numpy"`` for a (2, E) array, or ``"csv"`` for two columns with no header.
    """
    path = as_path("dataset_dir", dataset_dir) / as_path("edge_path", edge_path)
    if check_choice("edge_fmt", edge_fmt, ("numpy", "csv")) == "numpy":
        ends = np.array(map_npy(path))
    else:
        ends = np.loadtxt(path, np.int64, delimiter=",", ndmin=2, quotechar='"', encoding="utf-8-sig").T.copy()
    if ends.ndim != 2 or len(ends) != 2:
        raise BadValueError(f"{path} must hold 2 ends for each edge, as (2, E), but holds {describe(ends)}.")
    return ends[0], ends[1]
