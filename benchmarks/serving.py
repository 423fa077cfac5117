"""`serve` on short texts: latency, the throughput of 16 clients beside `predict`, and memory."""

import argparse
import asyncio
import csv
import itertools
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import LAUNCHER, describe_hardware

import fixmatch_boss

CLIENT_COUNT, LATENCY_REQUEST_COUNT, CHECKPOINT_COUNT = 16, 300, 4


async def send_requests(port: int, texts: Iterator[str]) -> list[float]:
    """Return each request's seconds. The client is minimal, since it shares the server's cores."""
    (reader, writer), durations = await asyncio.open_connection("127.0.0.1", port), []
    for text in texts:
        body, started_at = json.dumps({"text": text}).encode(), time.perf_counter()
        writer.write(
            b"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        headers = await reader.readuntil(b"\r\n\r\n")
        content = await reader.readexactly(int(re.findall(rb"Content-Length: (\d+)", headers)[0]))
        if not headers.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(content)
        durations.append(time.perf_counter() - started_at)
    writer.close()
    return durations


async def measure_throughput(port: int, texts: list[str]) -> float:
    shared_texts, started_at = iter(texts), time.perf_counter()
    await asyncio.gather(*(send_requests(port, shared_texts) for _ in range(CLIENT_COUNT)))
    return len(texts) / (time.perf_counter() - started_at)


def measure_predict(train_dir: str, texts: list[str]) -> float:
    """Return texts per second from an empty embedding cache, with the model already loaded."""
    with tempfile.TemporaryDirectory() as cache_dir:
        run = fixmatch_boss.load(train_dir, cache_dir)
        run.predict(["warm-up"])
        started_at = time.perf_counter()
        run.predict(texts)
        return len(texts) / (time.perf_counter() - started_at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_dir", help="a run on texts")
    parser.add_argument("table", help="a CSV with short texts in its column `text`")
    parser.add_argument("--requests", type=int, default=100_000)
    options = parser.parse_args()
    with open(options.table, encoding="utf-8") as file:
        samples = [row["text"] for row in csv.DictReader(file)]
    # Numbered, so that no text repeats.
    texts = [f"{x} {n}" for n, x in zip(range(options.requests), itertools.cycle(samples))]
    print(describe_hardware())
    print(f"predict: {measure_predict(options.train_dir, texts[:3000]):.0f} texts/s", flush=True)
    command = [*LAUNCHER, "serve", f"--train_dir={options.train_dir}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(next(re.findall(r":(\d+)/", x)[0] for x in process.stdout if "http" in x))
            durations = asyncio.run(send_requests(port, iter(texts[:LATENCY_REQUEST_COUNT])))
            print(f"one client: {1e3 * statistics.median(durations):.1f} ms at the median")
            for index in range(CHECKPOINT_COUNT):
                rate = asyncio.run(measure_throughput(port, texts[index::CHECKPOINT_COUNT]))
                status = Path(f"/proc/{process.pid}/status").read_text()
                megabytes = int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) >> 10
                print(f"{CLIENT_COUNT} clients: {rate:.0f} texts/s, {megabytes} MB", flush=True)
        finally:
            process.kill()


if __name__ == "__main__":
    main()
