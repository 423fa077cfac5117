"""The labeling app, in Chromium and over HTTP, on servers that the tests start on loopback."""

import contextlib
import errno
import http.client
import os
import re
import threading

import numpy as np
import pytest
from app_helpers import (
    call_api,
    read_saved_labels,
    serve_project,
    wait_for_item,
    wait_until,
    wait_until_saved,
)
from data_fixtures import format_flags
from image_fixtures import CLASS_COLORS, read_table, write_label_table, write_siglip
from playwright.sync_api import expect
from test_relabeling import rotate_file_names

import fixmatch_boss
from fixmatch_boss.app.spelling import find_similar_names
from libml.data.dataset import open_dataset


def test_from_groups_to_a_run_by_keyboard_alone(page, app_setup, job):
    (settings, truth), press = app_setup, page.keyboard.press
    with serve_project(**settings) as address:
        page.goto(address)
        expect(page.locator(".groups [data-item]")).to_have_count(
            sum(len(x["items"]) for x in wait_until(lambda: call_api(address, "state")["groups"]))
        )
        press("Tab"), press("Tab"), press("Tab")
        names = []
        for group in call_api(address, "state")["groups"]:
            name = truth[group["items"][0]]
            page.keyboard.type(name[:2] if name in names else name)
            if name in names:
                press("ArrowDown")
            press("Enter")
            names += [name] * (name not in names)
            wait_until_saved(page)
        press("Enter")
        item = None
        for _ in range(4):
            press(str(names.index(truth[item := wait_for_item(page, item)]) + 1))
        expect(page.locator("#saved")).to_have_text("16 labels saved")
        press("u")
        expect(page.locator(".stage")).to_have_attribute("data-item", str(item))
        labels = read_saved_labels(settings["directory"])
        assert len(labels) == 15 and labels.items() <= job.truth.items()
        page.get_by_role("link", name="Audit").press("Enter")
        expect(page.get_by_label("Target precision")).to_be_visible()
        for _ in range(16):
            press(str(names.index(truth[item := wait_for_item(page, item)]) + 1))
            assert "%" not in page.inner_text(".answers")
        expect(page.locator("#quality")).to_contain_text("Audited accuracy 100%")
        expect(page.get_by_role("img", name="Precision against coverage")).to_be_visible()
        expect(page.locator(".acceptance .badge")).to_have_text("Not certified")
        page.get_by_label("Target precision").press("Home")
        expect(page.locator(".acceptance .badge")).to_have_text("Certified")
        accepted_count = int(page.inner_text(".accepted-count strong"))
        page.get_by_role("link", name="Finish").press("Enter")
        page.get_by_role("button", name="Write the run").press("Enter")
        page.locator("#write-sorted-1").press("Enter")
        expect(page.locator("code").last).to_contain_text("run-1-sorted")
        expect(page.locator(".run")).to_contain_text("Certified: at least 80% precision")
        assert page.locator("script").count() == 1
    run = fixmatch_boss.load(settings["directory"] / "run-1")
    assert read_saved_labels(settings["directory"]) == labels
    assert len(run.predictions.labeled_rows) == 15
    assert run.predictions.accepted.sum() == 15 + accepted_count
    assert dict(zip(run.predictions.paths, run.predictions.labels, strict=True)) == job.truth
    assert "in an audit of 16" in run.report().read_text(encoding="utf-8")


def test_the_grid_and_the_classes_by_mouse_in_two_tabs(page, app_setup, job, tmp_path):
    settings, _ = app_setup
    settings["arch"] = f"{settings['arch']}+{write_siglip(tmp_path / 'siglip')}"
    with serve_project(**settings, labeled=job.images["labeled"]) as address:
        other = page.context.new_page()
        other.goto(address + "#classes")
        page.goto(address)
        expect(page.locator("#quality")).to_contain_text("Estimated accuracy")
        page.get_by_role("link", name="Browse").click()
        page.get_by_label("What to show").select_option(label="<script>")
        expect(page.locator(".caption").first).to_contain_text("% <script>")
        tiles = page.locator(".tile")
        tiles.nth(0).click()
        tiles.nth(2).click(modifiers=["Shift"])
        assert list(read_saved_labels(settings["directory"])) == [""]  # the imported labels
        page.get_by_role("button", name="Confirm 3 selected").click()
        expect(other.locator("#saved")).to_have_text("6 labels saved")
        page.get_by_role("button", name="Confirm page").click()
        expect(other.locator("#saved")).not_to_have_text("6 labels saved")
        labels = read_saved_labels(settings["directory"])
        assert {label for path, label in labels.items() if path} == {"<script>"}
        page.get_by_role("searchbox").fill("anything")
        page.keyboard.press("Enter")
        expect(page.get_by_text("123 images")).to_be_visible()
        first = tiles.first.get_attribute("data-item-id")
        tiles.first.click()
        page.get_by_role("button", name="Find similar").click()
        expect(page.get_by_text("123 images", exact=True)).to_be_visible()
        assert tiles.first.get_attribute("data-item-id") == first and "view=like" in page.url
        other.get_by_label("A new class").fill("<scritp>")
        other.get_by_role("button", name="Add").click()
        other.get_by_role("button", name="Keep only <script>").click()
        other.get_by_role("button", name="Edit <script>").click()
        other.keyboard.type("green"), other.keyboard.press("Tab")
        other.keyboard.type("green things\n")
        expect(other.locator(".class-row", has_text="green things")).to_contain_text("precision")
        expect(page.get_by_label("What to show")).to_contain_text("green")
    rows = read_table(settings["directory"] / "classes.csv")
    expected = {"007": "", "green": "green things", "=1+1": ""}
    assert {row["name"]: row["description"] for row in rows} == expected
    assert "<script>" not in read_saved_labels(settings["directory"]).values()


def test_a_full_disk_a_missing_image_and_a_stopped_server_are_reported(
    page, app_setup, job, monkeypatch
):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    settings, _ = app_setup
    with serve_project(**settings, labeled=job.images["labeled"]) as address:
        page.goto(address)
        item = wait_for_item(page)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", raise_disk_full)
            page.keyboard.press("1")
            expect(page.get_by_role("alert")).to_contain_text(re.compile("Not saved.*disk is full"))
        expect(page.locator("#saved")).to_have_text("3 labels saved")
        (path := open_dataset(settings["unlabeled"]).sources[item == 0]).unlink()
        page.goto(address + "#browse?view=all")
        expect(page.locator(".grid")).to_contain_text(f"{path.name} is missing")
    expect(page.get_by_role("alert")).to_contain_text("The app has stopped")


def test_only_the_owner_of_the_address_is_served_and_only_the_project(app_setup):
    settings, _ = app_setup
    with serve_project(**settings) as address:
        host, token = address.split("/")[2:4]

        def get_status(path, method="GET", **headers):
            connection = http.client.HTTPConnection(host)
            connection.request(method, path, "{}", {"Content-Type": "application/json"} | headers)
            return connection.getresponse().status

        assert get_status(f"/{token}/state", Host="localhost:9999") == 200  # through a tunnel
        assert get_status(f"/{token}/do/restore-skipped", "POST", Origin=f"http://{host}") == 200
        assert {get_status(path) for path in ("/", "/state", f"/{token[:-1]}/state")} == {403}
        assert get_status(f"/{token}/state", Host="other.example") == 403
        assert (
            get_status(f"/{token}/do/restore-skipped", "POST", Origin="http://other.example") == 403
        )
        for path in (
            "../server.py",
            "..%2fserver.py",
            "items/120/small",
            "items/-1/small",
            "download/project",
        ):
            assert get_status(f"/{token}/{path}") in (400, 404)
        with (
            pytest.raises(fixmatch_boss.UserError, match="open in another terminal"),
            serve_project(**settings),
        ):
            pass


def test_labels_survive_kills_at_random_moments(app_setup, launch_cli):
    (settings, _), generator, acknowledged = app_setup, np.random.default_rng(0), set()
    names = open_dataset(settings["unlabeled"]).names
    command = format_flags(project=settings.pop("directory"), class_names="a,b", **settings)
    for _ in range(3):
        process = launch_cli("label", "--nobrowser", *command)
        address = process.stdout.readline().split()[-1]
        assert acknowledged <= {names[int(item)] for item in call_api(address, "state")["labels"]}
        threading.Timer(generator.uniform(0.05, 0.15), process.kill).start()
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                call_api(
                    address, "do/label", {"labels": [[item := int(generator.integers(120)), "a"]]}
                )
                acknowledged.add(names[item])
        process.wait()
        assert acknowledged <= read_saved_labels(settings["unlabeled"].with_name("project")).keys()
    assert acknowledged


def test_labels_follow_renumbered_files_and_a_wrong_one_is_flagged(app_setup, job, tmp_path):
    settings, _ = app_setup
    rows = [(f"unlabeled/{path}", name) for path, name in list(job.truth.items())[::8]]
    rows[0] = rows[0][0], "=1+1"
    settings["labeled"] = write_label_table(tmp_path / "given.csv", rows)
    contents = {(tmp_path / path).read_bytes(): name for path, name in rows}
    with serve_project(**settings) as address:
        wait_until(lambda: call_api(address, "state")["suspectCount"])
        (suspect,) = call_api(address, "grid?view=suspects")["items"]
        assert rows[0][0].endswith(call_api(address, f"items/{suspect}")["name"])
    del settings["labeled"]
    rotate_file_names(settings["unlabeled"])
    with serve_project(**settings):
        labels = read_saved_labels(settings["directory"]).items()
    assert {(settings["unlabeled"] / path).read_bytes(): name for path, name in labels} == contents
    assert set(CLASS_COLORS) == set(contents.values())


def test_typos_are_found_and_numbered_names_are_not():
    assert not find_similar_names(("shirt", "t-shirt"))
    assert find_similar_names(
        ("scratch", "scratches", "sign 1", "sign 2", "rust", "rsut", "dust")
    ) == [
        ("scratch", "scratches"),
        ("rust", "rsut"),
    ]
