"""The `Modality` of embeddings that were computed elsewhere."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from libml.backbones.identity import VECTOR_PREFIX, deserialize_vector, require_width
from libml.data.label_table import LabelTable, TableOptions
from libml.data.manifest import Manifest, Modality
from libml.modalities.embedding.reading import read_embeddings
from libml.modalities.embedding.rows import HASH_HEADER, EmbeddingRows, decode_vector, hash_source
from libml.modalities.embedding.tables import read_labeled_embeddings

_EXCERPT_LENGTH = 280


@dataclass(frozen=True)
class EmbeddingModality(Modality):
    """The rows of an array or of a table's column `embedding`. A source is a serialized vector."""

    width: int | None = None  # None until some embeddings have been listed
    pool: EmbeddingRows | None = field(default=None, compare=False)  # what label tables refer to

    modality_name = "embedding"
    column_name = HASH_HEADER
    media_type = "text/plain"
    validation_shape = ()
    prompts = ()
    suffixes = ()
    version = 1

    @classmethod
    def from_state(cls, fitted_state: Any) -> "EmbeddingModality":
        """Restore a modality from its `fitted_state`, which is empty before fitting."""
        return cls(fitted_state["width"] if fitted_state else None)

    @property
    def fitted_state(self) -> Any:
        return {"width": self.width}

    def fit_manifests(self, *manifests: Manifest) -> "EmbeddingModality":
        sources = (x.sources[row] for x in manifests for row in range(len(x)))
        widths = (len(deserialize_vector(x)) for x in sources if x.startswith(VECTOR_PREFIX))
        return replace(self, width=self.width or next(widths, None))

    def is_english(self, manifest: Manifest) -> bool:
        return True

    def list_items(self, source: Any) -> Manifest:
        """List the rows of a .npy or .npz file, a table, an array or a sequence of vectors."""
        rows = EmbeddingRows(*read_embeddings(source))
        require_width(width := rows.vectors.shape[1], self.width, rows.table.path)
        names = list(map(str, range(1, len(rows) + 1)))
        return Manifest(EmbeddingModality(width, rows), names, rows, table=rows.table)

    def read_inline_table(self, source: Any, options: TableOptions) -> LabelTable:
        return read_labeled_embeddings(source, self.pool, self.width, options)

    def format_cell(self, source: str, table_path: Path) -> str:
        return hash_source(source).hex()

    def get_context_cells(self, source: Any) -> dict[str, str]:
        return getattr(source, "cells", {})

    def is_item_file(self, path: Path) -> bool:
        return False

    def explain_unsupported_format(self, path: Path) -> str | None:
        return None

    def hash_item(self, source: Any) -> bytes:
        return hash_source(source)

    def decode_item(self, source: Any, shape: tuple[int, ...]) -> str:
        decode_vector(source)
        return str(source)

    def render_item(self, source: Any, max_size: int) -> bytes:
        """Return the other cells of the item's row, one per line."""
        cells = self.get_context_cells(source).items()
        text = "\n".join(f"{name}: {cell}" for name, cell in cells if cell)
        excerpt = text[:_EXCERPT_LENGTH] + "…" * (len(text) > _EXCERPT_LENGTH)
        return excerpt.encode(errors="replace")

    def render_preview(self, source: Any, max_bytes: int) -> str:
        return self.render_item(source, 0).decode()
