"""Input in the labeling app applies only to the item on screen, and undo only to its own origin."""

import random
import re

import pytest
from app_helpers import (
    REACTION_TIME_MS,
    call_api,
    click_slowly_twice,
    read_saved_labels,
    wait_for_item,
    wait_until_saved,
)
from image_fixtures import CLASS_COLORS
from playwright.sync_api import expect

from libml.data.dataset import open_dataset

INITIAL_LABEL_COUNT = 3
ITEM_ID = re.compile(r"\d+")
CLASS_NAMES = sorted(CLASS_COLORS)  # in the order of their keys


def expect_new_labels(page, count):
    expect(page.locator("#saved")).to_have_text(f"{INITIAL_LABEL_COUNT + count} labels saved")


def get_label(address, item, table="labels"):
    return call_api(address, "state")[table].get(str(item))


def test_enter_after_a_click_on_undo_labels_the_restored_item(page, address):
    page.goto(address)
    first = wait_for_item(page)
    page.keyboard.press("1")
    second = wait_for_item(page, first)
    page.keyboard.press("1")
    expect_new_labels(page, 2)
    page.locator("#undo").click()
    expect(page.locator(".stage")).to_have_attribute("data-item", str(second))
    page.keyboard.press("Enter")
    wait_for_item(page, second)
    expect_new_labels(page, 2)
    assert get_label(address, first) and get_label(address, second)


def test_undo_and_redo_name_their_change_and_keep_to_their_tab_and_screen(page, address):
    page.goto(address)
    labeled = wait_for_item(page)
    page.keyboard.press("1")
    skipped = wait_for_item(page, labeled)
    page.keyboard.press("S")  # as with Caps Lock
    wait_for_item(page, skipped)
    other_tab = page.context.new_page()
    other_tab.goto(address)
    other_item = wait_for_item(other_tab)
    other_tab.keyboard.press("2")
    expect_new_labels(other_tab, 2)
    page.keyboard.press("u")
    name = call_api(address, f"items/{skipped}")["name"]
    expect(page.locator("#notice")).to_have_text(f"Undone: Skipped {name}.")
    expect(page.locator(".stage")).to_have_attribute("data-item", str(skipped))
    page.keyboard.press("u")
    expect_new_labels(page, 1)
    assert not get_label(address, labeled) and get_label(address, other_item)
    page.reload()
    wait_for_item(page)
    page.keyboard.press("y")
    expect(page.locator("#notice")).to_contain_text("Redone: Labeled")
    page.get_by_role("link", name="Audit").click()
    expect(page.get_by_label("Target precision")).to_be_visible()
    page.keyboard.press("u")
    expect(page.locator("#notice")).to_contain_text("nothing to undo")
    assert get_label(address, labeled) == CLASS_NAMES[0]


@pytest.mark.parametrize("screen, table", [("queue", "labels"), ("audit", "auditAnswers")])
def test_a_double_click_answers_once_and_the_strip_changes_that_answer(
    page, address, screen, table
):
    page.goto(f"{address}#{screen}")
    first, initial_answers = wait_for_item(page), call_api(address, "state")[table]
    button = page.locator(".class-list button").nth(1)
    click_slowly_twice(page, button, lambda: wait_for_item(page, first))
    assert call_api(address, "state")[table] == initial_answers | {str(first): CLASS_NAMES[1]}
    page.get_by_role("button", name=f"Change answer 1: {CLASS_NAMES[1]}").click()
    expect(page.locator("#viewer .preview")).to_have_attribute("data-item", str(first))
    assert ("Prediction" in page.inner_text("#viewer")) <= (screen == "queue")
    page.keyboard.press("3")
    expect(page.locator(".history-entry .saved")).to_have_text([CLASS_NAMES[2]])
    assert get_label(address, first, table) == CLASS_NAMES[2]


def test_a_double_click_confirms_one_page_and_removes_one_class(page, address):
    page.goto(address + "#browse?view=all")
    expect(page.get_by_role("button", name="Confirm page of 16")).to_be_enabled()
    confirm_button = page.get_by_role("button", name="Confirm page")

    def wait_for_next_page():
        expect(page.locator("#tile-31 [data-item]")).to_be_in_viewport()

    click_slowly_twice(page, confirm_button, wait_for_next_page)
    expect_new_labels(page, 16)
    call_api(address, "do/add-classes", {"names": ["apple", "pear"]})
    page.get_by_role("link", name="Classes").click()
    page.get_by_role("button", name="Edit apple").click()
    remove_button = page.get_by_role("button", name="Remove")
    click_slowly_twice(page, remove_button, expect(remove_button).to_be_hidden)
    assert [x["name"] for x in call_api(address, "state")["classes"]] == [*CLASS_NAMES, "pear"]


@pytest.mark.parametrize("screen", ["queue", "browse?view=all"])
def test_a_key_counts_only_once_the_item_is_painted(page, address, screen):
    delayed_routes = []
    page.route("**/items/*/*", lambda route: delayed_routes.append(route))
    page.goto(f"{address}#{screen}", wait_until="domcontentloaded")
    expect(page.locator("main .preview").first).to_be_attached()
    page.keyboard.press("c"), page.keyboard.press("1")
    expect(page.locator("#notice")).to_contain_text(" yet")
    expect_new_labels(page, 0)
    page.unroute("**/items/*/*")  # continues the delayed requests
    expect(preview := page.locator("main .preview").first).to_have_attribute("data-item", ITEM_ID)
    item = preview.get_attribute("data-item")
    page.keyboard.press("1")
    expect_new_labels(page, 1)
    assert get_label(address, item)


def test_a_dropped_request_stays_on_its_item_until_it_is_retried(page, address):
    page.goto(address)
    item = wait_for_item(page)
    is_dropping = [True]  # a route that removes itself can let its own request through
    page.route("**/do/label*", lambda route: route.abort() if is_dropping else route.continue_())
    page.keyboard.press("2")
    expect(page.locator(".history-entry .failed")).to_have_text(f"Not saved: {CLASS_NAMES[1]}")
    is_dropping.clear()
    page.wait_for_timeout(500)  # several polls
    expect(page.locator("#error")).to_contain_text("Not saved")
    assert wait_for_item(page) == item
    page.keyboard.press("r")
    expect_new_labels(page, 1)
    expect(page.locator("#error")).to_be_hidden()
    assert get_label(address, item) == CLASS_NAMES[1]


def test_a_key_is_ignored_just_after_another_tab_has_answered_the_item(page, address):
    page.goto(address)
    item = wait_for_item(page)
    page.evaluate("performance.now = () => 0")  # the reaction time never passes
    call_api(address, "do/label", {"labels": [[item, CLASS_NAMES[0]]]})
    wait_for_item(page, item)
    page.keyboard.press("2")
    expect(page.locator("#notice")).to_contain_text("had just changed")
    expect_new_labels(page, 1)


def test_a_typed_name_is_never_replaced_by_a_similar_class(page, address):
    call_api(address, "do/add-classes", {"names": ["t-shirt", "shirts"]})
    page.goto(address)
    item, combobox = wait_for_item(page), page.get_by_role("combobox")
    page.keyboard.type("/shoe")
    page.keyboard.press("Escape")
    expect(combobox).to_have_value("")
    page.keyboard.type("/shirt\n\n")
    expect_new_labels(page, 1)
    assert get_label(address, item) == "shirt"
    page.keyboard.press("u")  # the class and the label are one step
    expect_new_labels(page, 0)
    assert "shirt" not in [entry["name"] for entry in call_api(address, "state")["classes"]]


# Independently of the app's own code: what was on screen at each input.
RECORD_SCREEN = """() => {
  for (const type of ["keydown", "click"]) addEventListener(type, event => {
    const image = document.querySelector("#viewer img") ?? document.querySelector(".stage img");
    if (event.detail < 2) window.shown = {
      item: image?.naturalWidth ? Number(image.src.split("/").at(-2)) : null,
      prediction: document.querySelector("#accept .chip")?.textContent,
    };
  }, {capture: true});
}"""


@pytest.mark.parametrize("seed", [1, 2])
def test_random_input_ends_with_the_labels_that_the_screen_showed(page, address, app_setup, seed):
    generator, (settings, _) = random.Random(seed), app_setup
    names, undo_stack, redo_stack = open_dataset(settings["unlabeled"]).names, [{}], []

    def answer_item(send_input, class_name):
        """Input that the app refuses, it must refuse aloud. Any other applies to what was shown."""
        wait_for_item(page)
        send_input()
        wait_until_saved(page)
        shown = page.evaluate("shown")
        if "No answer was recorded" in page.inner_text("#notice"):
            page.wait_for_timeout(REACTION_TIME_MS)
            return answer_item(send_input, class_name)
        if page.locator("#error").is_visible():
            page.get_by_role("button", name="Retry").click()
            wait_until_saved(page)
        label = shown["prediction"] if class_name == "predicted" else class_name
        if (updated := undo_stack[-1] | {shown["item"]: label}) != undo_stack[-1]:
            undo_stack.append(updated)
            redo_stack.clear()

    page.goto(address)
    page.evaluate(RECORD_SCREEN)
    for _ in range(25):
        index, kind = generator.randrange(3), generator.choice("kkkcddesuuyhf")
        key, button = str(index + 1), page.locator("main .class-list button").nth(index)
        if kind == "f":
            page.route("**/do/label*", lambda route: route.abort(), times=1)
        if kind == "h" and undo_stack[-1]:
            generator.choice(page.locator(".history-entry").all()[:3]).click()
            expect(page.locator("#viewer .preview")).to_have_attribute("data-item", ITEM_ID)
        if kind in "uy":
            page.keyboard.press(kind)
            wait_until_saved(page)
            if kind == "u" and len(undo_stack) > 1:
                redo_stack.append(undo_stack.pop())
            elif kind == "y" and redo_stack:
                undo_stack.append(redo_stack.pop())
        elif kind in "cd":
            answer_item(button.click if kind == "c" else button.dblclick, CLASS_NAMES[index])
        else:
            key, label = {"e": ("Enter", "predicted"), "s": ("s", None)}.get(
                kind, (key, CLASS_NAMES[index])
            )
            answer_item(lambda key=key: page.keyboard.press(key), label)
    expected = {names[item]: label for item, label in undo_stack[-1].items() if label}
    saved = read_saved_labels(settings["directory"])
    assert len(expected) > 4 and {path: x for path, x in saved.items() if path} == expected
    for entry in page.locator(".history-entry").all():
        label = undo_stack[-1][int(entry.get_attribute("data-item-id"))]
        assert entry.locator(".answer").inner_text() == (label or "skipped")
