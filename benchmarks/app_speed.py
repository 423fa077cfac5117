"""Latency of the labeling app: a cold start on real images, then large pools.

The large pools are one-pixel images whose synthetic embeddings are written to the cache in advance.
"""

import argparse
import contextlib
import json
import re
import shutil
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import LAUNCHER, describe_hardware
from learner_speed import make_overlapping_classes
from PIL import Image
from playwright.sync_api import sync_playwright

from fixmatch_boss.pipelines.backbones import Backbones
from libml.backbones.embedder import Embedder
from libml.modalities.image.modality import IMAGE_MODALITY

CLASS_NAMES = [f"class {index}" for index in range(20)]
MEASURE_SCROLL_FPS = """async () => {
  const grid = document.querySelector(".grid"), start = performance.now();
  for (let frame = 0; frame < 120; frame++) {
    grid.scrollTop += grid.scrollHeight / 130;
    await new Promise(requestAnimationFrame);
  }
  return 120000 / (performance.now() - start);
}"""

# Milliseconds from each of 30 keys until the next item is painted, and until the refit is shown.
MEASURE_KEY_LATENCY = """async () => {
  const stage = document.querySelector(".stage"), activity = document.getElementById("activity");
  const waitUntil = condition => new Promise(resolve => {
    const observer = new MutationObserver(() => {
      if (condition()) observer.disconnect(), resolve(performance.now());
    });
    observer.observe(document.body, {attributes: true, childList: true, subtree: true});
  });
  const saved = document.getElementById("saved"), latencies = [];
  for (let index = 0; index < 30; index++) {
    await new Promise(resolve => setTimeout(resolve, 300));
    const previous = stage.dataset.item, start = performance.now();
    const times = Promise.all([
      waitUntil(() => stage.dataset.item && stage.dataset.item !== previous),
      waitUntil(() => saved.textContent.endsWith("saved") && activity.hidden),
    ]);
    stage.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter", bubbles: true}));
    latencies.push((await times).map(time => time - start));
  }
  return latencies;
}"""


class AppProcess:
    def __init__(self, *flags: str) -> None:
        self.start_time = time.perf_counter()
        self.process = subprocess.Popen(
            [*LAUNCHER, "label", "--nobrowser", *flags], stdout=subprocess.PIPE, text=True
        )
        self.address = next(line for line in self.process.stdout if "http" in line).split()[-1]

    def request_json(self, path: str, body: Any = None) -> Any:
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(self.address + path, data, headers)
        ) as response:
            return json.load(response)

    def wait_until(self, predicate: Callable[[dict], Any]) -> float:
        while not predicate(self.request_json("state")):
            time.sleep(0.05)
        return time.perf_counter()


@contextlib.contextmanager
def launch_app(*flags: str) -> Iterator[AppProcess]:
    app = AppProcess(*flags)
    try:
        yield app
    finally:
        app.process.kill()
        app.process.wait()


def write_synthetic_pool(directory: Path, item_count: int, cache_directory: Path) -> None:
    """Each image's pixel encodes its index, which a stub encoder maps to an embedding."""
    directory.mkdir()
    for index in range(item_count):
        Image.new("RGB", (1, 1), index).save(directory / f"{index:06}.png")
    encoders, offset = Backbones.from_arch(None, cache_directory).embedder.encoders, 0
    embeddings = make_overlapping_classes(
        item_count, len(CLASS_NAMES), sum(sum(encoder.feature_widths) for encoder in encoders)
    )[0]

    class StubEncoder:
        def __init__(self, encoder: Any, columns: np.ndarray) -> None:
            self.cache_key, self.feature_widths, self.input_shape = (
                encoder.cache_key,
                encoder.feature_widths,
                encoder.input_shape,
            )
            self.prepare_runtime, self._columns = lambda: 64, columns

        def __call__(self, batch: np.ndarray) -> np.ndarray:
            return self._columns[batch[:, 0, 0] @ (1, 1 << 8, 1 << 16)]

    stubs = [
        StubEncoder(
            encoder, embeddings[:, offset : (offset := offset + sum(encoder.feature_widths))]
        )
        for encoder in encoders
    ]
    Embedder(stubs, cache_directory)(IMAGE_MODALITY.list_items(directory))


def measure_large_pool(temp_directory: Path, item_count: int) -> None:
    write_synthetic_pool(
        pool_directory := temp_directory / f"pool{item_count}", item_count, temp_directory / "cache"
    )
    flags = (
        f"--project={pool_directory}-project",
        f"--unlabeled={pool_directory}",
        f"--cache_dir={temp_directory}/cache",
    )
    with launch_app(*flags, f"--class_names={','.join(CLASS_NAMES)}") as app:
        app.wait_until(lambda state: state["quality"] and state["encodedCount"] == item_count)
        save_seconds, refit_seconds = [], []
        for item_id in range(45):
            start = time.perf_counter()
            app.request_json(
                "do/label", {"labels": [[item_id, CLASS_NAMES[item_id % len(CLASS_NAMES)]]]}
            )
            save_seconds.append(time.perf_counter() - start)
            refit_seconds.append(app.wait_until(lambda state: not state["isFitting"]) - start)
        print(
            f"{item_count:,} images: saved in {1e3 * statistics.median(save_seconds):.0f} ms",
            f"(at most {1e3 * max(save_seconds):.0f})",
        )
        print(
            f"  refitted in {statistics.median(refit_seconds[20:]):.2f} s",
            f"(at most {max(refit_seconds[20:]):.2f})",
        )
        with sync_playwright() as driver:
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(app.address + "#queue")
            page.wait_for_selector(".stage [data-item]")
            latencies = np.array(page.evaluate(MEASURE_KEY_LATENCY))
            for name, values in zip(("next item", "predictions"), latencies.T, strict=True):
                print(f"  key to {name}: {np.median(values):.0f} ms (at most {values.max():.0f})")
            page.goto(app.address + "#browse?view=all")
            page.wait_for_selector(".tile img")
            print(f"  the grid scrolls at {page.evaluate(MEASURE_SCROLL_FPS):.0f} frames/s")
        peak_kilobytes = re.findall(
            r"VmHWM:\s*(\d+)", Path(f"/proc/{app.process.pid}/status").read_text()
        )
        print(f"  peak RSS {int(peak_kilobytes[0]) >> 10} MB")
    with launch_app(*flags) as app:
        page_seconds = app.wait_until(lambda _: True) - app.start_time
        model_seconds = (
            app.wait_until(lambda state: state["quality"] and state["queue"]) - app.start_time
        )
        print(
            f"  reopens in {page_seconds:.1f} s, with predictions after {model_seconds:.1f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory of real images")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temp_directory:
        flags = f"--project={temp_directory}/cold", f"--cache_dir={temp_directory}/cache"
        with launch_app(*flags, f"--unlabeled={options.images}") as app:
            print(
                "Groups after",
                f"{app.wait_until(lambda state: state['groups']) - app.start_time:.1f} s, cold",
            )
        for item_count in options.counts:
            measure_large_pool(Path(temp_directory), item_count)


if __name__ == "__main__":
    main()
