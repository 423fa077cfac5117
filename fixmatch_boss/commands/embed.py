"""The `embed` command."""

import logging
from pathlib import Path

from fixmatch_boss.commands.arguments import parse_item_arguments
from fixmatch_boss.config.paths import require_outputs_outside

log = logging.getLogger(__name__)


def run_command(
    *items: str,
    out: str,
    arch: str | None = None,
    text_column: str | None = None,
    precision: str = "auto",
    cache_dir: str | None = None,
) -> None:
    """Save the embeddings of the files, directories or table named after the flags, as .npz."""
    import numpy as np

    from fixmatch_boss.pipelines.embed import encode_items
    from libml.io.files import write_atomically
    from libml.io.tables import require_new_file

    require_outputs_outside(items, out=out)
    require_new_file(output_path := Path(out).expanduser())
    encoded = encode_items(parse_item_arguments(items), arch, precision, cache_dir, text_column)
    readable = encoded.to_dataset()
    with write_atomically(output_path) as temporary_path, open(temporary_path, "wb") as file:
        np.savez(file, paths=readable.names.astype(str), embeddings=readable[:])
    log.info("Wrote %s embeddings to %s", f"{len(readable):,}", out)
