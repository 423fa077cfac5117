"""Starting the labeling app, calling it, and waiting for its background threads."""

import contextlib
import json
import re
import threading
import time
import urllib.request

from image_fixtures import read_table
from playwright.sync_api import expect

import fixmatch_boss
from fixmatch_boss.app.launching import start_server

expect.set_options(timeout=20_000)
REACTION_TIME_MS = 750  # the app ignores answers for 700 ms after an unexpected change of item


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def wait_for_fit(project, model):
    """Return the fit to the project's current annotations and whole pool."""

    def get_current_fit():
        assert not model.error_message
        fit = model.snapshot.fit
        is_current = (
            fit and fit.classifier and model.is_complete and fit.annotations == project.annotations
        )
        return (
            is_current and ((fit.predictions.class_indices >= 0) == model.is_encoded).all() and fit
        )

    return wait_until(get_current_fit)


def finish_project(export_worker, kind="run"):
    """Write a run or an output of the last one, and return the run."""
    if kind == "run":
        export_worker.write_run()
    else:
        export_worker.write_output(kind, export_worker.list_runs()[0]["number"])
    wait_until(lambda: not export_worker.get_status()["task"])
    assert not export_worker.get_status()["error"]
    return fixmatch_boss.load(export_worker.list_runs()[0]["path"])


@contextlib.contextmanager
def serve_project(directory, **settings):
    with start_server(
        directory, **{name: str(value) for name, value in settings.items()}
    ) as started:
        server, address = started
        threading.Thread(target=server.run, daemon=True).start()
        yield address
        for channel in list(server.active_channels.values()):
            channel.will_close = True


def call_api(address, path, body=None, **headers):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        address + path, data, {"Content-Type": "application/json"} | headers
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def read_saved_labels(project_directory, table="labels.csv"):
    """Return the table's labels by path within the pool. Other items share the key ""."""
    rows = read_table(project_directory / table)
    return {row["path"].partition("unlabeled/")[2]: row["label"] for row in rows}


def wait_for_item(page, last=None):
    """Return the item that the stage has painted, once that is not `last`."""
    stage = page.locator(".stage")
    expect(stage).to_have_attribute("data-item", re.compile(rf"^(?!{last}$)\d+$"))
    return int(stage.get_attribute("data-item"))


def wait_until_saved(page):
    expect(page.locator("#saved")).to_contain_text("saved")


def click_slowly_twice(page, locator, wait_between):
    """A double click whose second half arrives after the page has reacted to the first."""
    locator.hover()
    page.mouse.down(), page.mouse.up()
    wait_between()
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)
    wait_until_saved(page)
