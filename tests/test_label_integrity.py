"""Whatever a user does, each label stays on its item, and no other label exists."""

import contextlib
import io
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from app_helpers import finish_project, wait_for_fit
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from image_fixtures import CLASS_COLORS, create_image, read_table
from text_fixtures import TOPICS, create_ticket

import fixmatch_boss
from fixmatch_boss.app.launching import open_project
from libml.backbones import catalog

CONTENT_COUNT = 12
ROWS = st.integers(0, 99)  # taken modulo the pool's size
CLASS_INDICES = st.integers(0, 2)


class TextPool:
    """A table. Contents are identified by their index in `contents`."""

    def __init__(self, root):
        self.path = root / "pool.jsonl"
        self.contents = [create_ticket(x, seed) for seed in range(4) for x in TOPICS]

    def write_rows(self, rows, generation):
        self.path.write_text("".join(json.dumps({"text": self.contents[x]}) + "\n" for x in rows))

    def list_names(self, rows, generation):
        return [str(row + 1) for row in range(len(rows))]


class ImagePool:
    """A directory, whose files take other names in each generation."""

    def __init__(self, root):
        self.path, self.contents = root / "pool", []
        for seed, color in itertools.product(range(4), CLASS_COLORS.values()):
            create_image(color, seed).save(file := io.BytesIO(), "PNG")
            self.contents.append(file.getvalue())

    def write_rows(self, rows, generation):
        shutil.rmtree(self.path, ignore_errors=True)
        for name, content_index in zip(self.list_names(rows, generation), rows, strict=True):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(self.contents[content_index])

    def list_names(self, rows, generation):
        return [f"{generation}/{row:02}.png" for row in range(len(rows))]


class LabelingSession(RuleBasedStateMachine):
    """Contents 0 to 2 keep one label per class and stay in the pool, so a run can always train."""

    def __init__(self, pool_class, arch):
        super().__init__()
        self.root, self.arch = Path(tempfile.mkdtemp(dir=".")).absolute(), arch
        self.pool, self.rows, self.generation = pool_class(self.root), [*range(CONTENT_COUNT)], 0
        self.classes, self.labels, self.history = ["a", "b", "c"], {}, []
        self.stack, self.last_run, self.numbers = contextlib.ExitStack(), None, itertools.count()
        self.pool.write_rows(self.rows, self.generation)
        self.restart_app()
        self.content_ids = self.project.pool.ids.tolist()
        for index, name in enumerate(self.classes):
            self.project.add_classes([name])
            self.project.set_labels({index: name}, "browsing")
            self.labels[index] = name
        self.restart_app()

    def teardown(self):
        self.stack.close()

    @rule()
    def restart_app(self):
        self.stack.close()
        opened = open_project(self.root / "project", unlabeled=self.pool.path, arch=self.arch)
        self.project, self.model, self.export_worker = self.stack.enter_context(opened)
        self.history = []
        if self.labels:
            wait_for_fit(self.project, self.model)
        self.app_rows = list(self.rows)

    @rule(row=ROWS, class_index=st.none() | CLASS_INDICES)
    def set_label(self, row, class_index):
        row %= len(self.app_rows)
        if (content_index := self.app_rows[row]) >= len(self.classes):
            label = None if class_index is None else self.classes[class_index]
            self.record_change(self.classes, self.labels | {content_index: label})
            self.project.set_labels({row: label}, "active_learning")

    @rule(class_index=CLASS_INDICES)
    def rename_class(self, class_index):
        old, new = self.classes[class_index], f"class {next(self.numbers)}"
        classes = [new if name == old else name for name in self.classes]
        self.record_change(classes, {k: new if v == old else v for k, v in self.labels.items()})
        self.project.edit_class(old, new)

    @precondition(lambda self: self.history)
    @rule()
    def undo_change(self):
        self.project.revert_change("undo")
        self.classes, self.labels = self.history.pop()

    @rule(row=ROWS, is_restarted=st.booleans())
    def duplicate_item(self, row, is_restarted):
        self.write_pool([self.rows[row % len(self.rows)], *self.rows], is_restarted)

    @rule(row=ROWS, is_restarted=st.booleans())
    def delete_item(self, row, is_restarted):
        if self.rows[row := row % len(self.rows)] >= len(self.classes):
            self.write_pool(self.rows[:row] + self.rows[row + 1 :], is_restarted)

    @rule(random=st.randoms(), is_moved=st.booleans(), is_restarted=st.booleans())
    def reorder_items(self, random, is_moved, is_restarted):
        self.generation += is_moved
        self.write_pool(random.sample(self.rows, len(self.rows)), is_restarted)

    @rule()
    def finish_run(self):
        self.last_run, self.run_labels = finish_project(self.export_worker), dict(self.labels)
        self.check_run()

    @precondition(lambda self: self.last_run)
    @rule()
    def train_next_round(self):
        number = next(self.numbers)
        self.last_run = fixmatch_boss.train(
            from_run=self.last_run, seed=number + 2, train_dir=self.root / f"round-{number}"
        )
        self.check_run()

    @invariant()
    def check_project(self):
        expected = {self.content_ids[index]: label for index, label in self.labels.items()}
        rows = read_table(self.root / "project/labels.csv")
        assert {bytes.fromhex(row["content"]): row["label"] for row in rows} == expected
        assert len(rows) == len(expected)
        shown = self.project.get_item_labels(self.project.annotations.store.labels)
        assert [shown.get(row) for row in range(len(self.app_rows))] == [
            self.labels.get(index) for index in self.app_rows
        ]

    def check_run(self):
        stored = {key: x.label for key, x in self.last_run.read_labels().labels.items()}
        assert stored == {self.content_ids[k]: label for k, label in self.run_labels.items()}
        outputs = read_table(self.last_run.directory / "predictions.csv")
        assert [row["path"] for row in outputs] == self.pool.list_names(self.rows, self.generation)
        user_labels = [row["label"] if row["source"] == "user" else None for row in outputs]
        assert user_labels == [self.run_labels.get(index) for index in self.rows]

    def record_change(self, classes, labels):
        labels = {index: label for index, label in labels.items() if label}
        if (classes, labels) != (self.classes, self.labels):
            self.history.append((self.classes, self.labels))
        self.classes, self.labels = classes, labels

    def write_pool(self, rows, is_restarted):
        self.rows = rows
        self.pool.write_rows(rows, self.generation)
        if is_restarted:
            self.restart_app()


@pytest.mark.parametrize("pool_class", [TextPool, ImagePool])
def test_labels_are_never_lost_moved_or_invented(pool_class, job, text_job, monkeypatch):
    monkeypatch.setattr(catalog, "DEFAULT_IMAGE_SIZE", 28)
    arch = text_job.arch if pool_class is TextPool else job.pretrained["arch"]
    run_state_machine_as_test(
        lambda: LabelingSession(pool_class, arch),
        settings=settings(
            max_examples=8, stateful_step_count=25, suppress_health_check=list(HealthCheck)
        ),
    )
