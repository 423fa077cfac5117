"""Time and peak memory of every command and the Python API, at two input sizes ten times apart."""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from common import LAUNCHER, describe_hardware, measure_command
from PIL import Image

PREDICT_SCRIPT = "import sys, fixmatch_boss; fixmatch_boss.load(sys.argv[1]).predict(sys.argv[2])"
LITERT_SCRIPT = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
run = Interpreter(sys.argv[1], num_threads=2).get_signature_runner()
for _ in range(int(sys.argv[2])):
    run(images=np.zeros((1, 224, 224, 3), np.uint8))
"""


def write_dataset(directory: Path, class_count: int, images_per_class: int) -> None:
    generator = np.random.default_rng(class_count)
    for class_index in range(class_count):
        pattern = generator.integers(0, 256, (4, 4, 3))
        for index in range(images_per_class + 1):
            path = directory / (
                f"pool/{class_index}-{index}.png" if index else f"labeled/{class_index}/0.png"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = (pattern + generator.normal(0, 40, pattern.shape)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).resize((64, 64)).save(path)


def write_photos(directory: Path, photo_count: int) -> None:
    directory.mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)
    photo = Image.fromarray(noise).resize((4000, 3000))
    for index in range(photo_count):
        photo.save(directory / f"{index}.jpg", quality=90, comment=f"{photo_count}-{index}")


def prepare_commands(directory: Path, scale: int) -> dict[str, list[object]]:
    """Write the input files to `directory`; return the commands by name, in dependency order."""
    write_dataset(directory, 10 * scale, 10)
    write_photos(directory / "photos", 5 * scale)
    pool, labeled, run_flag = (
        directory / "pool",
        directory / "labeled",
        f"--train_dir={directory}/run",
    )
    data_flags, python = [f"--labeled={labeled}", f"--unlabeled={pool}"], LAUNCHER[0]
    arguments_by_name = {
        "train, cold cache": ["train", *data_flags, run_flag],
        "train, warm cache": ["train", *data_flags, f"{run_flag}2"],
        "train --arch=small --train_kimg=1": [
            *data_flags,
            f"{run_flag}3",
            "--arch=small",
            "--train_kimg=1",
        ],
        "suggest": [
            "suggest",
            data_flags[1],
            f"--classes={10 * scale}",
            f"--out={directory}/first",
        ],
        "suggest --from": ["suggest", f"--from={directory}/run", f"--out={directory}/next"],
        "predict, warm cache": ["predict", run_flag, pool],
        "predict, from scratch": ["predict", f"{run_flag}3", pool],
        "predict, 12-megapixel photos (5, 50)": ["predict", run_flag, directory / "photos"],
        "predict, one new image": [
            "predict",
            run_flag,
            f"--cache_dir={directory}/new",
            pool / "0-1.png",
        ],
        "evaluate (10, 100)": ["evaluate", run_flag, f"--test={labeled}"],
        "report": ["report", run_flag],
        "audit (10, 100)": ["audit", run_flag, f"--count={10 * scale}"],
        "audit --answers": ["audit", run_flag, f"--answers={directory}/answers.csv"],
        "export, SavedModel": ["export", run_flag, f"--out={directory}/saved"],
        "export, LiteRT": ["export", run_flag, f"--out={directory}/lite", "--format=litert"],
        "export, ONNX": ["export", run_flag, f"--out={directory}/model.onnx", "--format=onnx"],
        "embed, warm cache": ["embed", f"--out={directory}/rows.npz", pool],
        "sort": ["sort", run_flag, f"--out={directory}/sorted"],
        "--help": ["--help"],
    }
    with open(directory / "answers.csv", "w", newline="") as file:
        rows = ((f"pool/{path.name}", path.stem.split("-")[0]) for path in pool.iterdir())
        csv.writer(file).writerows(rows)
    return {name: [*LAUNCHER, *command] for name, command in arguments_by_name.items()} | {
        "Python: load and predict": [python, "-c", PREDICT_SCRIPT, directory / "run", pool],
        "LiteRT model (10, 100)": [python, "-c", LITERT_SCRIPT, directory / "lite", 10 * scale],
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows: dict[str, list[str]] = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as temp_directory:
            for name, command in prepare_commands(Path(temp_directory), scale).items():
                seconds, peak_megabytes = measure_command(
                    command, FIXMATCH_BOSS_CACHE=f"{temp_directory}/cache"
                )
                rows.setdefault(name, []).append(f"{seconds:.1f} s, {peak_megabytes} MB")
            print(
                "Report:", (Path(temp_directory) / "run/report.html").stat().st_size // 1000, "kB"
            )
    print(
        f"{describe_hardware()}\n"
        "| | 10 classes, 100 images | 100 classes, 1,000 images |\n|---|---|---|"
    )
    print(*(f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items()), sep="\n")


if __name__ == "__main__":
    main()
