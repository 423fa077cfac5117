"""Agreement with `predict`, and throughput, of each export, preprocessed as in docs/exports.md."""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from common import REPOSITORY_ROOT, describe_hardware

import fixmatch_boss
from libml.distributed.runtime import start_tensorflow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("images", type=Path, help="a directory of class directories")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--formats", nargs="+", default=["litert", "onnx", "saved_model"])
    options = parser.parse_args()
    start_tensorflow()
    manual_text, namespace = (REPOSITORY_ROOT / "docs/exports.md").read_text("utf-8"), {}
    exec(re.findall(r"```python\n(.*?)\nwith open", manual_text, re.DOTALL)[0], namespace)
    run, paths = fixmatch_boss.load(options.run), sorted(options.images.glob("*/*"))
    paths = paths[:: len(paths) // options.count][: options.count]
    expected = run.predict(paths).probabilities
    print(describe_hardware())
    for export_format in options.formats:
        with tempfile.TemporaryDirectory() as temp_directory:
            run.export(model_path := f"{temp_directory}/model", export_format)
            if export_format == "onnx":
                session = namespace["onnxruntime"].InferenceSession(model_path)

                def run_model(images, session=session):
                    return {"probabilities": session.run(None, {"images": images})[0]}
            elif export_format == "litert":
                run_model = namespace["Interpreter"](
                    model_path, num_threads=2
                ).get_signature_runner()
            else:
                model = namespace["tf"].saved_model.load(model_path)
                run_model = model.signatures["serving_default"]
            start = time.perf_counter()
            outputs = [
                run_model(images=namespace["preprocess_image"](path, run.config)[None])
                for path in paths
            ]
            throughput, actual = (
                len(paths) / (time.perf_counter() - start),
                np.concatenate([output["probabilities"] for output in outputs]),
            )
        agreement, max_error = (
            np.mean(actual.argmax(1) == expected.argmax(1)),
            np.abs(actual - expected).max(),
        )
        print(
            f"{export_format}: {agreement:.1%} label agreement,",
            f"max error {max_error:.0e}, {throughput:.1f} images/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
