"""Reducing HTML to its text, without changing ids or the inputs of stored runs."""

import hashlib
import json

import pytest

from libml.data.dataset import open_dataset
from libml.data.encoding import decode_rows
from libml.modalities.detection import create_modality

MARKUP = "<html><style>p {color: red}</style><p>My <b>ref</b>und</p><p>is&nbsp;late</p></html>"


def decode_text(text, **options):
    return decode_rows(open_dataset([text], **{"modality": "text"} | options), [0], ())[0][0]


@pytest.mark.parametrize(
    "text, expected",
    [
        (MARKUP, "My refund is late"),
        ("one<br />two <ann@example.com>", "one two <ann@example.com>"),
        ("<![if x]><![odd]><p>a &lt; b</p>", "a < b"),
        ("Q&amp;A at ?a=1&copy=2", "Q&A at ?a=1&copy=2"),
    ],
)
def test_markup_is_reduced(text, expected):
    assert decode_text(text) == expected


@pytest.mark.parametrize("text", ["a < b > c", "center a <div> of List<int>", "<p><img src=a></p>"])
def test_plain_text_and_markup_without_text_are_unchanged(text):
    assert decode_text(text) == text


def test_ids_and_stored_runs_keep_the_markup():
    current, stored = create_modality("text"), create_modality("text", None, None)
    assert decode_text(MARKUP, modality=stored, text_column="body") == MARKUP
    assert stored.version == 1 != current.version
    for modality in (current, stored):
        item_id = bytes(open_dataset([MARKUP], modality=modality).ids[0])
        assert item_id == hashlib.sha256(MARKUP.encode()).digest()[:16]
        state = json.loads(json.dumps(modality.fitted_state))
        assert create_modality("text", None, state) == modality
