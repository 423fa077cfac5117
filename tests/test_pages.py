import shutil

import numpy as np
import pytest
from image_fixtures import CLASS_COLORS, create_image

import fixmatch_boss
from fixmatch_boss.reporting.rendering import render_thumbnails
from libml.io.files import read_json, write_json
from libml.modalities.image.modality import IMAGE_MODALITY


def test_the_report_is_remade_offline_and_shows_names_as_text(page, trained_run, tmp_path, cli):
    directory = shutil.copytree(trained_run.directory, tmp_path / "run")
    (directory / "report.html").unlink()
    assert "as measured: none" in cli("report", f"--train_dir={directory}").stdout
    page.goto((directory / "report.html").as_uri())
    assert set(CLASS_COLORS) <= set(page.locator("h3").all_inner_texts())
    assert page.locator(".matrix th[scope=row]").all_inner_texts() == trained_run.classes
    assert page.locator("script").count() == 0
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 27
    assert bool(page.locator("polyline").count()) == (not trained_run.settings.has_backbone)


def test_the_report_shows_errors_and_changes_and_names_the_worst_class(
    page, get_run, job, tmp_path
):
    mislabeled = [create_image(CLASS_COLORS["007"], seed) for seed in range(500, 506)]
    labeled = mislabeled, ["=1+1"] * len(mislabeled)
    run = fixmatch_boss.train(
        from_run=get_run("pretrained").directory, labeled=labeled, train_dir=tmp_path
    )
    page.goto(run.report().as_uri())
    text = page.inner_text("main")
    assert "Weakest classes, as measured: 007 " in text and "Labeled: 4 of 7" in text
    assert "007, predicted as =1+1" in text and "was 007, is =1+1" in text


@pytest.mark.parametrize("viewport_width", [375, 1280])
def test_the_report_shows_whole_file_names_and_bars_on_one_scale(
    page, get_run, tmp_path, viewport_width
):
    directory = shutil.copytree(get_run("pretrained").directory, tmp_path / "run")
    review, shares = read_json(directory / "review.json"), [0.6, 0.3, 0.1]
    for gallery, share in zip(review["galleries"].values(), shares, strict=True):
        gallery |= {"share": share, "count": int(100 * share)}
        gallery["most"][0]["name"] = "camera-7/2024-05-17T12.30.00_frame_000123456789.jpg"
    write_json(directory / "review.json", review)
    page.set_viewport_size({"width": viewport_width, "height": 800})
    page.goto(fixmatch_boss.load(directory).report().as_uri())
    is_overflowing = "elements => elements.some(x => x.scrollWidth > x.clientWidth)"
    assert not page.locator("html, figcaption code").evaluate_all(is_overflowing)
    bars = [bar.bounding_box() for bar in page.locator(".bar").all()]
    assert len({bar["x"] for bar in bars}) == 1
    widths = np.array([bar["width"] for bar in bars])
    np.testing.assert_allclose(widths / widths.sum(), shares, atol=0.005)


def test_the_next_step_of_a_run_in_a_project_reopens_the_project(
    page, get_run, tmp_path, cli, monkeypatch
):
    directory = shutil.copytree(get_run("pretrained").directory, tmp_path / "my project/run-1")
    assert "label --from=run-1" in fixmatch_boss.load(directory).report().read_text("utf-8")
    write_json(directory.parent / "project.json", {})
    monkeypatch.chdir(tmp_path)
    expected = "fixmatch-boss label '--project=my project'"
    assert expected in cli("report", "--train_dir=my project/run-1").stdout
    page.goto((directory / "report.html").as_uri())
    assert expected in page.locator("pre").all_inner_texts()


def test_the_thumbnails_of_a_hundred_classes_fit_in_a_page():
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    assert sum(map(len, render_thumbnails([noise] * 1100, IMAGE_MODALITY))) < 8_100_000
