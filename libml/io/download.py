"""Resumable downloads, with checksum verification and a progress bar."""

import hashlib
import http.client
import os
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from libml.errors import UserError
from libml.io.files import hold_lock, remove_file, replace_path


class ChecksumError(OSError):
    """A completed download does not have the published checksum."""


@dataclass(frozen=True)
class RemoteFile:
    """A file's URL and its expected checksum."""

    url: str
    md5: str  # the checksum that dataset publishers provide

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


def download_file(remote: RemoteFile, path: Path, remedy: str) -> None:
    """Save `remote` at `path`. On failure, raise a UserError that ends with `remedy`."""
    try:
        resume_download(path, lambda file: _append_remainder(remote, file), "md5", remote.md5)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"Could not download {remote.name} ({error}). Repeat the command to resume. {remedy}"
        ) from None


def resume_download(
    path: Path, append_remainder: Callable[[BinaryIO], None], algorithm: str, checksum: str
) -> None:
    """Create `path` from a partial file that persists across errors and killed processes.

    Parameters
    ----------
    path : Path
        Exists only once it is complete and verified.
    append_remainder : callable
        Takes the partial file, positioned at its end, and writes the remaining bytes.
    algorithm : str
        The name of a `hashlib` algorithm.
    checksum : str
        The expected hex digest. A mismatch deletes the partial file and raises ChecksumError.
    """
    partial_path = path.with_name(f"{path.name}.incomplete")
    with hold_lock(path.with_name(f".{path.name}.lock")):
        if path.exists():  # another process finished it
            return
        with open(partial_path, "ab+") as file:
            append_remainder(file)
            file.seek(0)
            digest = hashlib.file_digest(
                file, lambda: hashlib.new(algorithm, usedforsecurity=False)
            ).hexdigest()
            os.fsync(file.fileno())
        if digest != checksum:
            remove_file(partial_path)
            raise ChecksumError(f"its {algorithm} checksum is {digest}, not {checksum}")
        replace_path(partial_path, path)


def _append_remainder(remote: RemoteFile, file: BinaryIO) -> None:
    headers = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
    request = urllib.request.Request(remote.url, headers=headers)
    try:
        response = urllib.request.urlopen(request, timeout=30)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # no byte remains
            return
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server sends the whole file
        file.seek(0)
        file.truncate()
    offset = file.tell()
    size = response.length and offset + response.length
    with (
        response,
        tqdm(desc=remote.name, initial=offset, total=size, unit="B", unit_scale=True) as progress,
    ):
        while chunk := response.read(1 << 20):
            progress.update(file.write(chunk))
        if response.length:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {size:,} bytes")
