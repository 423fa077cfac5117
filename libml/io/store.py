"""Key-value caches that tolerate killed writers, concurrent use and corruption."""

import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from libml.io.files import write_atomically

log = logging.getLogger(__name__)
_SCHEMA = "CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER)"
# Earlier releases wrote this table. It has no checksums, so its values cannot be verified.
_DROP_UNCHECKED_TABLE = "DROP TABLE IF EXISTS store"
# Corruption can change a value's type, and reading invalid UTF-8 as text raises an error.
_SELECT = "SELECT CAST(value AS BLOB), CAST(checksum AS INTEGER) FROM entries WHERE key = ?"


def load_or_compute(directory: Path, key: object, compute: Callable[[], bytes]) -> bytes:
    """Return the bytes cached under `repr(key)` if their checksum matches, else `compute()`."""
    path = directory / hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        checksum, content = file.read(4), file.readall()
        if content and checksum == zlib.crc32(content).to_bytes(4):
            return content
    content = compute()
    with (
        suppress(OSError),
        write_atomically(path) as temporary_path,
        open(temporary_path, "wb") as file,
    ):
        file.writelines([zlib.crc32(content).to_bytes(4), content])
    return content


def _compute_checksum(key: bytes, value: bytes) -> int:
    """Include `key`, because a corrupt index can point to another entry's intact value."""
    return zlib.crc32(value, zlib.crc32(key))


class KeyValueCache:
    """A SQLite cache at `path`. If that is None, unreadable or unwritable, it acts as empty."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._writable = path, path is not None

    def read_values(self, keys: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Yield the index in `keys` and the value of each entry whose checksum matches."""
        if self._path is None or not self._path.exists():
            return
        with self._handle_errors(), closing(sqlite3.connect(self._path, timeout=60)) as connection:
            for index, key in enumerate(keys):
                value, checksum = connection.execute(_SELECT, (key,)).fetchone() or (None, None)
                if value is not None and checksum == _compute_checksum(key, value):
                    yield index, value

    def write_values(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        """Store the (key, value) `pairs` in one transaction."""
        if self._path is None or not self._writable:
            return
        with self._handle_errors():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
                connection.execute(_SCHEMA)
                connection.execute(_DROP_UNCHECKED_TABLE)
                rows = ((key, value, _compute_checksum(key, value)) for key, value in pairs)
                connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            if "no such table" not in str(error):
                self._writable = False
                log.warning("The cache %s is disabled (%s).", self._path, error)
        except sqlite3.DatabaseError as error:
            log.warning("The cache %s is corrupt (%s) and will be rebuilt.", self._path, error)
            with self._handle_errors():
                assert self._path is not None
                self._path.unlink(missing_ok=True)
