"""The `Modality` of texts."""

import hashlib
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from libml.backbones.tokenizer import Tokenizer
from libml.data.encoding import decode_rows
from libml.data.filesystem import escape_filename
from libml.data.label_table import LabelTable, TableOptions
from libml.data.manifest import InferredSchema, Manifest, Modality, list_directory
from libml.errors import DecodeError, UserError
from libml.io.files import is_path
from libml.io.tables import TABLE_SUFFIXES, Table, is_dataframe
from libml.modalities.text import tables
from libml.modalities.text.language import detect_english
from libml.modalities.text.markup import reduce_html

log = logging.getLogger(__name__)
Source = str | Path | None  # a text, a .txt file, or None for a value that is not a string
_MAX_CHARACTERS = 30_000  # a longer text is truncated, so that it fits in a spreadsheet's cell
_EXCERPT_LENGTH = 280
_LANGUAGE_SAMPLE_SIZE = 500
_DOCUMENT_SUFFIXES = ".pdf", ".doc", ".docx", ".odt", ".rtf", ".eml"


@dataclass(frozen=True)
class TextModality(Modality):
    """Texts from a table's column, .txt files or strings."""

    text_column: str | None = None  # None infers it from the header
    reduces_html: bool = True  # False in runs that were trained on the markup

    modality_name = "text"
    column_name = tables.DEFAULT_TEXT_HEADER
    media_type = "text/plain"
    validation_shape = ()
    prompts = ("{}", "This is about {}.")
    suffixes = ("txt",)

    @classmethod
    def from_state(cls, text_column: str | None, fitted_state: Any) -> "TextModality":
        """Restore a modality from its `fitted_state`, which is None if it keeps markup."""
        return cls(text_column, reduces_html=fitted_state is not None)

    @property
    def fitted_state(self) -> Any:
        return {"reduces_html": True} if self.reduces_html else None

    @property
    def version(self) -> object:
        return 2 if self.reduces_html else 1

    def fit_manifests(self, *manifests: Manifest) -> "TextModality":
        return self

    def is_english(self, manifest: Manifest) -> bool:
        rows = range(len(manifest))[:: len(manifest) // _LANGUAGE_SAMPLE_SIZE + 1]
        texts, content_hashes = decode_rows(manifest, rows, ())
        return detect_english(texts[content_hashes != 0])

    def list_items(self, source: Any) -> Manifest:
        """List a table, a directory, a file or a list. In a list, only a `Path` is a file."""
        if is_dataframe(source):
            return self._list_table(tables.read_text_table(source, self.text_column))
        if is_path(source):
            path = Path(source).expanduser()
            if not os.path.exists(path):
                raise UserError(f"{str(source)[:200]} is missing. Pass texts in a table or a list.")
            if path.is_dir():
                return list_directory(path, self)
            if not self.is_item_file(path):
                return self._list_table(tables.read_text_table(path, self.text_column))
            source = [path]
        if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes):
            type_name = type(source).__name__
            raise UserError(f"Texts must be a table, a directory or a list, not {type_name}.")
        names, sources = list[str](), list[Source]()
        for index, item in enumerate(source):
            if not isinstance(item, os.PathLike):
                names.append(str(index))
                sources.append(str(item) if isinstance(item, str) else None)
            elif self.is_item_file(path := Path(item).expanduser()):
                names.append(escape_filename(os.fspath(item)))
                sources.append(path)
            elif path.is_file():
                raise UserError(f"{path} is not a .txt file. Pass a table directly, not in a list.")
            else:
                files = list_directory(path, self)
                names += [f"{escape_filename(path.as_posix())}/{name}" for name in files.names]
                sources += [files.sources[row] for row in range(len(files))]
        return Manifest(self, names, sources)

    def read_inline_table(self, source: Any, options: TableOptions) -> LabelTable | None:
        return tables.read_labeled_texts(source, self.text_column, options)

    def format_cell(self, source: Source, table_path: Path) -> str:
        return self.decode_item(source, ())

    def is_item_file(self, path: Path) -> bool:
        return path.suffix.lower() == ".txt"

    def explain_unsupported_format(self, path: Path) -> str | None:
        if path.suffix.lower() in TABLE_SUFFIXES:
            return "it is a table, which is read only if its own path is passed"
        if path.suffix.lower() in _DOCUMENT_SUFFIXES:
            return f"{path.suffix} is not supported: save it as .txt"
        return None

    def hash_item(self, source: Source) -> bytes:
        return hashlib.sha256(self.decode_item(source, ()).encode()).digest()

    def decode_item(self, source: Source, shape: tuple[int, ...]) -> str:
        """Return the text in NFC with collapsed whitespace, so that its copies share an id."""
        text = " ".join(unicodedata.normalize("NFC", _read_raw_text(source)).split())
        if not text:
            raise DecodeError("it is empty")
        return text[:_MAX_CHARACTERS].rstrip().encode(errors="replace").decode()

    def preprocess_item(self, item: str) -> str:
        return reduce_html(item) if self.reduces_html else item

    def render_item(self, source: Source, max_size: int) -> bytes:
        """Return UTF-8 with the original line breaks: an excerpt if `max_size` is a thumbnail's."""
        try:
            text = _read_raw_text(source).strip()
        except DecodeError as error:
            text = f"({error})"
        max_length = _MAX_CHARACTERS if max_size > _EXCERPT_LENGTH else _EXCERPT_LENGTH
        return (text[:max_length] + "…" * (len(text) > max_length)).encode(errors="replace")

    def render_preview(self, source: Source, max_bytes: int) -> str:
        return self.render_item(source, 0).decode()

    def _list_table(self, table: Table) -> Manifest:
        if not (columns := tables.find_text_columns(table, self.text_column)):
            raise tables.make_column_error(table, "text")
        names = list(map(str, range(1, len(table.rows) + 1)))
        texts = [tables.join_cells(row, columns) for row in table.rows]
        inferred = InferredSchema.from_table(table, text_column=columns)
        return Manifest(self, names, texts, table=table, inferred=inferred)


def report_truncated_texts(tokenizers: Sequence[Tokenizer], manifest: Manifest) -> int:
    """Log and return the number of texts that the shortest of `tokenizers` truncates."""

    def decode_texts() -> Iterator[str]:
        for row in range(len(manifest)):
            with suppress(DecodeError):
                text = manifest.modality.decode_item(manifest.sources[row], ())
                yield manifest.modality.preprocess_item(text)

    shortest = min(tokenizers, key=lambda t: t.max_tokens - t.prefix_length, default=None)
    if shortest and (truncated_count := shortest.count_truncated(decode_texts())):
        log.info(
            "%s of %s texts are truncated to their first %d tokens (`max_tokens`).",
            f"{truncated_count:,}",
            f"{len(manifest):,}",
            shortest.max_tokens,
        )
        return truncated_count
    return 0


def _read_raw_text(source: Source) -> str:
    if source is None:
        raise DecodeError("it is not a string")
    if isinstance(source, str):
        return source
    try:
        with open(source, encoding="utf-8-sig") as file:
            text = file.read(4 * _MAX_CHARACTERS)
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise DecodeError(error.strerror) from None
    if "\0" in text:
        raise DecodeError("it is not UTF-8 text: save it as UTF-8")
    return text
