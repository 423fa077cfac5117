"""New groups in a later batch, and texts that the encoder cannot read."""

from types import SimpleNamespace

import numpy as np
import pytest
from data_fixtures import format_flags
from image_fixtures import CLASS_COLORS, create_image, read_table, save_image
from text_fixtures import write_csv

import fixmatch_boss
from fixmatch_boss.analysis.drift import detect_drift
from libml.modalities.text.coverage import is_unsupported_text


def draw_batches(seed, new_count):
    generator = np.random.default_rng(seed)
    centers = generator.normal(size=(5, 24))
    labels = np.append(generator.integers(4, size=400 - new_count), [4] * new_count).astype(int)
    points = centers[labels] + generator.normal(size=(400, 24))
    return points[:250], points[250:]


def test_a_new_class_is_drift_and_supplies_the_examples():
    for seed in range(5):
        assert min(detect_drift(*draw_batches(seed, 22)).example_rows) >= 150 - 22


def test_batches_from_the_pools_distribution_seldom_report_drift():
    assert sum(bool(detect_drift(*draw_batches(seed, 0))) for seed in range(100)) <= 6


def test_predict_reports_drift_by_name_and_not_on_the_pool(get_run, job, tmp_path, cli):
    run = get_run("pretrained")
    for seed, color in enumerate([*CLASS_COLORS.values()] * 15, 1000):
        save_image(create_image(color, seed), tmp_path / f"known-{seed}.png")
    for seed in range(15):
        save_image(create_image((250, 250, 250), seed), tmp_path / f"white-{seed}.png")
    warning = cli("predict", f"--train_dir={run.directory}", tmp_path).stderr
    assert "drift" in warning and warning.count("white-") == 5 and "known-" not in warning
    assert not run.predict(job.images["unlabeled"]).drift_examples


def test_unknown_tokens_are_never_accepted_even_beside_such_a_label(text_job, tmp_path, cli):
    unknown = ["พัสดุของฉัน", "📦🚚", "ฉันลืมรหัสผ่าน"]
    rows = [list(row.values()) for row in read_table(text_job.flags["labeled"])]
    labeled = write_csv(tmp_path / "labeled.csv", ("text", "label"), *rows, ("💳💸", "billing"))
    pool = write_csv(tmp_path / "pool.csv", ["text"], *zip([*unknown, *text_job.truth]))
    flags = format_flags(
        labeled=labeled, unlabeled=pool, arch=text_job.arch, train_dir=tmp_path / "r"
    )
    output = cli(*flags).stdout
    assert "cannot read 3 of" in output and "--arch=minilm-multilingual" in output
    run = fixmatch_boss.load(tmp_path / "r")
    for predictions in (run.predictions, run.predict(pool)):
        assert predictions.status[:3] == ["unfamiliar"] * 3 and not predictions.accepted[:3].any()


@pytest.mark.parametrize(
    "text, is_foreign",
    [
        ("Ich kann mich nicht anmelden", True),
        ("Je n'ai pas reçu ma facture", True),
        ("Моя карта заблокирована", True),
        ("Refund for order 5531", False),
        ("My trip to Los Angeles and El Paso", False),
        ("NullPointerException", False),
    ],
)
def test_foreign_text_is_unsupported_by_english_encoders_only(text, is_foreign):
    for is_english_only in (True, False):
        tokenizer = SimpleNamespace(
            is_english_only=is_english_only, unknown_id=0, encode_content=str.split
        )
        assert is_unsupported_text(tokenizer, text) == (is_foreign and is_english_only)
