"""Render HTML templates and the item previews that they embed."""

from collections.abc import Sequence
from typing import Any

import jinja2

from fixmatch_boss.reporting.formatting import format_proportion, format_test_scores
from libml.data.manifest import Modality
from libml.io.threads import map_prefetched

_PREVIEW_BYTES_PER_PAGE = 6_000_000  # base64 adds a third, and a page stays under 10 MB
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["percent"] = lambda fraction, digits=0: f"{fraction:.{digits}%}"
_TEMPLATES.filters["proportion"] = format_proportion
_TEMPLATES.filters["test_scores"] = format_test_scores


def render_template(template: str, **values: Any) -> str:
    """Render the package's template file `template` with `values`, HTML-escaped."""
    return _TEMPLATES.get_template(template).render(values)


def render_thumbnails(sources: Sequence[Any], modality: Modality) -> list[str]:
    """Return a preview of each of `sources`, sized so that all fit in one page."""
    max_bytes = _PREVIEW_BYTES_PER_PAGE // max(1, len(sources))
    return list(map_prefetched(lambda source: modality.render_preview(source, max_bytes), sources))
