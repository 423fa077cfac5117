"""A run's history: `metrics.jsonl`, and the same numbers for TensorBoard."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from fixmatch_boss.runs.directory import METRICS, read_history
from libml.io.files import write_text

Entry = dict[str, Any]


class History:
    """Appends entries to `path` and to the TensorBoard `events`, after the earlier `entries`."""

    def __init__(self, path: Path, events: tf.io.TFRecordWriter, entries: list[Entry]) -> None:
        self._path, self._events, self.entries = path, events, entries
        write_text(path, "".join(json.dumps(entry) + "\n" for entry in entries))
        for entry in entries:
            self._write_event(entry)

    def add_entry(self, entry: Entry) -> None:
        """Append `entry`, whose values are numbers or numbers by class."""
        self.entries.append(entry)
        with open(self._path, "a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(entry) + "\n")
        self._write_event(entry)
        self._events.flush()

    def _write_event(self, entry: Entry) -> None:
        event = tf.compat.v1.Event(step=entry["step"], wall_time=entry["seconds"])
        for name, value in entry.items():
            is_by_class = isinstance(value, dict)
            tagged = (
                {f"{name}/{key}": v for key, v in value.items()} if is_by_class else {name: value}
            )
            for tag, number in tagged.items():
                if tag != "step" and number is not None:
                    event.summary.value.add(tag=tag, simple_value=number)
        self._events.write(event.SerializeToString())


@contextmanager
def open_history(directory: Path, step: int) -> Iterator[History]:
    """Open the history in `directory`, without the entries after `step`, which will recur."""
    entries = [entry for entry in read_history(directory) if entry["step"] <= step]
    (directory / "tensorboard").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(
        str(directory / "tensorboard" / "events.out.tfevents.0.run")
    ) as events:
        yield History(directory / METRICS, events, entries)
