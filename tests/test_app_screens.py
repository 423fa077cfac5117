"""What each screen of the labeling app shows, in Chromium."""

import re

import pytest
from app_helpers import (
    call_api,
    read_saved_labels,
    serve_project,
    wait_for_item,
    wait_until,
    wait_until_saved,
)
from axe_playwright_python.sync_playwright import Axe
from image_fixtures import CLASS_COLORS, write_label_table
from playwright.sync_api import expect
from text_fixtures import TOPICS, create_ticket, write_csv

CLASS_NAMES = sorted(CLASS_COLORS)  # in the order of their keys
# Each screen, with an element that appears once it has loaded.
SCREENS = {
    "start": ".member [data-item]",
    "queue": ".stage [data-item]",
    "browse?view=all": ".tile [data-item]",
    "browse?view=all&item=1": "#viewer dd .chip",
    "classes": ".examples [data-item]",
    "audit": ".accepted-count",
    "finish": ".accepted-count",
}


@pytest.fixture
def text_address(text_job, tmp_path):
    """An app on a table of 11 texts and an empty row."""
    texts = [create_ticket(topic, seed) for topic in TOPICS for seed in range(4)]
    texts[5] = ""
    rows = ((f"T-{index}", text, "<b>web</b>") for index, text in enumerate(texts))
    pool = write_csv(tmp_path / "pool.csv", ("ticket", "text", "channel"), *rows)
    settings = {"unlabeled": pool, "arch": text_job.arch, "class_names": ",".join(TOPICS)}
    with serve_project(tmp_path / "project", **settings) as address:
        wait_until(lambda: call_api(address, "state")["quality"])
        yield address


def answer_audit(address, truth, count):
    for _ in range(count):
        item = call_api(address, "state")["auditQueue"][0]
        call_api(address, "do/answer", {"item": item, "answer": truth[item]})


@pytest.mark.parametrize(
    "fixture, color_scheme, width", [("address", "light", 1280), ("text_address", "dark", 375)]
)
def test_no_screen_overflows_or_has_a_serious_axe_violation(
    page, request, fixture, color_scheme, width
):
    address = request.getfixturevalue(fixture)
    page.emulate_media(color_scheme=color_scheme)
    page.set_viewport_size({"width": width, "height": 667})
    for screen, selector in SCREENS.items():
        page.goto(f"{address}#{screen}")
        expect(page.locator(selector).first).to_be_attached()
        violations = Axe().run(page).response["violations"]
        serious = [x for x in violations if x["impact"] in ("serious", "critical")]
        assert not [(screen, x["id"], x["nodes"][0]["html"]) for x in serious]
        assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth"), screen


def test_start_shows_changes_and_clears_each_tiles_label(page, app_setup):
    settings, _ = app_setup
    with serve_project(**settings) as address:
        page.goto(address)
        expect(page.get_by_label("Class names")).to_be_focused()
        page.keyboard.type("scratch, scratches, dent\n")
        expect(page.locator(".class-review .warning")).to_have_count(2)
        expect(page.locator("#quality")).to_contain_text("once two classes have a label")
        tiles = page.locator(".groups .card").first.locator(".member")
        for index in (1, 2):
            expect(tiles.nth(index).locator("[data-item]")).to_be_attached()
            tiles.nth(index).locator(".thumbnail").click()
        page.keyboard.type("dent\n")
        expect(page.locator("#saved")).to_have_text("3 labels saved")
        page.reload()
        expect(tiles.locator(".answer")).to_have_text(["dent"] * 3)
        expect(tiles.locator("[data-item]")).to_have_count(tiles.count())
        tiles.nth(2).locator(".thumbnail").click()
        page.keyboard.type("dent\n")
        expect(page.locator("#saved")).to_have_text("2 labels saved")
        tiles.first.locator(".thumbnail").press("Delete")
        page.keyboard.press("ArrowRight"), page.keyboard.press("1"), page.keyboard.press("f")
        expect(page.locator("#viewer .answer.saved")).to_have_text("scratch")
        assert list(read_saved_labels(settings["directory"]).values()) == ["scratch"]


def test_every_class_has_a_button_and_keeps_its_key_and_color(page, app_setup, job):
    def read_buttons():
        expect(page.locator(".class-button").nth(70)).to_be_attached()
        return page.locator(".class-button[data-class-name]:not(.suggestions *)").evaluate_all(
            """buttons => Object.fromEntries(buttons.map(button => [button.dataset.className,
            [button.lastChild.textContent, button.firstChild.style.cssText]]))"""
        )

    settings = app_setup[0] | {"labeled": job.images["labeled"]}
    page.set_viewport_size({"width": 375, "height": 667})
    with serve_project(**settings) as address:
        call_api(address, "do/add-classes", {"names": [f"class {x}" for x in range(74)]})
        page.goto(address + "#audit")
        item, buttons = wait_for_item(page), read_buttons()
        assert len({key for key, _ in buttons.values()}) == 78
        page.keyboard.type(buttons["class 73"][0])
        wait_for_item(page, item)
        page.locator("[data-class-name='class 72']").click()
        expect(page.locator(".history-entry .saved")).to_have_text(["class 72", "class 73"])
        expect(page.locator(".stage")).to_be_in_viewport(ratio=1)
        call_api(address, "do/remove-class", {"name": "class 0"})
    del buttons["class 0"]
    with serve_project(**settings) as address:
        for screen in ("queue", "browse"):
            page.goto(f"{address}#{screen}")
            assert read_buttons() == buttons


def test_the_viewer_zooms_steps_and_labels_and_is_in_the_address(page, address):
    page.goto(address + "#browse?view=all")
    expect(page.locator(".tile [data-item]").first).to_be_attached()
    page.keyboard.press("Enter"), page.keyboard.press("ArrowRight")
    page.reload()
    expect(page.locator("#viewer .preview")).to_have_attribute("data-item", "1")
    expect(page.locator("#viewer .facts")).to_contain_text(re.compile(r"Prediction.* \d+%"))
    width = page.locator("#viewer img").bounding_box()["width"]
    page.keyboard.press("+")
    assert page.locator("#viewer img").bounding_box()["width"] > 1.9 * width
    page.keyboard.press("2"), page.keyboard.press("Escape")
    expect(page.locator("#tile-1 .saved")).to_have_text(CLASS_NAMES[1])
    assert page.url.endswith("#browse?view=all")


def test_texts_are_a_searchable_table_and_an_empty_row_is_left_out(page, text_address):
    page.set_viewport_size({"width": 1280, "height": 1400})
    page.goto(text_address + "#browse?view=all")
    expect(page.get_by_role("columnheader")).to_have_text(["Text", "Class", "ticket", "channel"])
    expect(page.locator("#tile-3 .cell")).to_have_text(["T-3", "<b>web</b>"])
    expect(page.locator(".tile [data-item]")).to_have_count(12)
    page.keyboard.press("a"), page.keyboard.press("1")
    expect(page.locator("#notice")).to_contain_text("Left out as empty or missing: row 6")
    expect(page.locator("#saved")).to_have_text("11 labels saved")
    page.get_by_label("Search mode").select_option(label="Exact text")
    page.get_by_role("searchbox").fill("t-1")
    page.keyboard.press("Enter")
    expect(page.locator(".cell:nth-child(3)")).to_have_text(["T-1", "T-10", "T-11"])


def test_skipped_items_can_return_to_an_empty_queue(page, text_address):
    labels = [[item, list(TOPICS)[item // 4]] for item in range(1, 12)]
    call_api(text_address, "do/label", {"labels": labels})
    page.goto(text_address)
    assert wait_for_item(page) == 0
    page.keyboard.press("s")
    page.get_by_role("button", name="Return them to the queue").click()
    assert wait_for_item(page) == 0


def test_audit_answers_survive_page_confirmation_and_a_rename(page, address, app_setup):
    settings, truth = app_setup
    audited_items = [0, call_api(address, "state")["queue"][0]["id"], *range(100, 110)]
    for item in audited_items:
        call_api(address, "do/answer", {"item": item, "answer": truth[item]})
    assert not {x["id"] for x in call_api(address, "state")["queue"]} & set(audited_items)
    page.goto(address + "#browse?view=all")
    expect(page.locator("#tile-0 .answer")).to_have_text(f"audit: {truth[0]}")
    expect(page.locator("#tile-1 [data-item]")).to_be_attached()
    page.keyboard.press("c")
    wait_until_saved(page)
    assert call_api(address, "state")["auditAnswerCount"] == len(set(audited_items))
    result = call_api(address, "do/label", {"labels": [[0, truth[0]]]})["result"]
    assert "The audit no longer counts" in result["message"]
    wait_until(lambda: not call_api(address, "state")["isFitting"])
    state = call_api(address, "do/edit-class", {"name": truth[100], "new_name": "renamed"})
    assert (state["quality"]["source"], state["quality"]["accuracy"]) == ("audit", 1)
    assert state["isFitting"] or "renamed" in call_api(address, "grid?view=all")["classes"]


def test_classes_are_sorted_filtered_and_measured(page, address, app_setup):
    answer_audit(address, app_setup[1], 30)
    call_api(address, "do/add-classes", {"names": ["unused"]})
    page.goto(address + "#classes?sort=labels")
    expect(page.locator(".class-row h3 .chip")).to_have_text(["unused", *CLASS_NAMES])
    page.get_by_label("Filter").fill("007")
    page.reload()
    expect(page.locator(".class-row")).to_contain_text("100% precisionmeasured on")
    expect(page.locator(".examples img")).to_have_count(6)


def test_a_dismissed_warning_stays_dismissed_after_a_restart(page, app_setup, job, tmp_path):
    rows = [(f"unlabeled/{path}", name) for path, name in list(job.truth.items())[::8]]
    rows[0] = rows[0][0], "=1+1"
    settings = app_setup[0] | {"labeled": write_label_table(tmp_path / "given.csv", rows)}
    with serve_project(**settings) as address:
        call_api(address, "do/add-classes", {"names": ["rust", "rsut"]})
        page.goto(address + "#classes")
        for name in ("Keep =1+1", "Keep both"):
            page.get_by_role("button", name=name).click()
            expect(page.get_by_role("button", name=name)).to_be_hidden()
    with serve_project(**settings) as address:
        wait_until(lambda: call_api(address, "state")["quality"])
        state = call_api(address, "state")
        assert (state["suspectCount"], state["similarNames"]) == (0, [])


def test_finish_lists_every_run_with_its_changes(page, address, app_setup):
    page.goto(address + "#finish")
    page.click("#write-run")
    expect(page.locator(".run")).to_have_count(1)
    call_api(address, "do/label", {"labels": [[0, app_setup[1][0]]]})
    page.get_by_role("button", name="Write a new run").click()
    expect(page.locator(".run summary strong")).to_have_text(["Run 2", "Run 1"])
    expect(page.locator(".run").first).to_contain_text(f"{app_setup[1][0]} 1 to 2")
    with page.expect_download() as download:
        page.click("#download-predictions-1")
    predictions_path = app_setup[0]["directory"] / "run-1/predictions.csv"
    assert download.value.path().read_bytes() == predictions_path.read_bytes()
