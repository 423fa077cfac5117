"""Export the GPU runs, their data and the runner's source as one archive, in pieces under 64 MiB.

On the host: cat piece-* | tar xz && python benchmarks/run_exported.py exported/* --peer
"""

import argparse
import fnmatch
import itertools
import json
import tarfile
import tempfile
from pathlib import Path

from common import REPOSITORY_ROOT
from export_step import export

PIECE_BYTES = 60 * 2**20
_LABELS_250 = {"dataset": "cifar10.1@250-1"}
_META_T_PAPER = _LABELS_250 | {"recipe": "meta_t_paper", "train_kimg": 256}
# In order of value, which is also the order of their names. All but one use bfloat16.
RUNS = {
    "1-boss-250-bfloat16": _LABELS_250 | {"train_kimg": 352},
    "2-boss-250-float32": _LABELS_250 | {"train_kimg": 352},
    "3-fast-gpu-set-3": {"dataset": "cifar10p.3@10-1", "recipe": "fast_gpu"},
    "4-fast-gpu-set-1": {"dataset": "cifar10p.1@10-1", "recipe": "fast_gpu"},
    "5-fast-gpu-set-4": {"dataset": "cifar10p.4@10-1", "recipe": "fast_gpu"},
    "6-meta-t-250": _META_T_PAPER | {"method": "meta_t"},
    "7-fixmatch-250": _META_T_PAPER | {"method": "fixmatch"},
}


def write_pieces(output_directory: Path) -> None:
    """Archive `output_directory`/exported and the source, as `output_directory`/piece-NN."""
    for stale_piece in output_directory.glob("piece-*"):
        stale_piece.unlink()
    with tempfile.TemporaryFile(dir=output_directory) as file:
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            for package in ("benchmarks", "fixmatch_boss", "libml"):
                for path in sorted((REPOSITORY_ROOT / package).rglob("*.py")):
                    archive.add(path, path.relative_to(REPOSITORY_ROOT))
            archive.add(output_directory / "exported", "exported")
        file.seek(0)
        for index in itertools.count():
            if not (piece := file.read(PIECE_BYTES)):
                break
            (path := output_directory / f"piece-{index:02}").write_bytes(piece)
            print(f"{path}: {len(piece) / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", default="*", help=f"a glob pattern over {', '.join(RUNS)}")
    parser.add_argument("--settings", type=json.loads, default={}, help="overrides, as JSON")
    parser.add_argument("--check_steps", type=int, default=0, help="record this many losses")
    options = parser.parse_args()
    if not (names := fnmatch.filter(RUNS, options.only)):
        parser.error(f"--only={options.only} matches none of {', '.join(RUNS)}.")
    for name in names:
        settings, bfloat16 = RUNS[name] | options.settings, not name.endswith("float32")
        export(options.out / "exported" / name, settings, bfloat16, options.check_steps)
    write_pieces(options.out)


if __name__ == "__main__":
    main()
