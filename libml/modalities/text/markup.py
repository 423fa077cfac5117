"""Reducing HTML to its visible text."""

import html
import re
from html.parser import HTMLParser

_HIDDEN_TAGS = frozenset({"script", "style", "xml"})
_INLINE_TAGS = frozenset("a abbr b code em font i mark s small span strong sub sup u wbr".split())
_BLOCK_TAGS = frozenset(
    "article blockquote body br caption center col colgroup dd div dl dt figure footer h1 h2 h3 h4 "
    "h5 h6 head header hr html img li link meta o:p ol p pre section table tbody td tfoot th thead "
    "title tr ul".split()
)
_TAGS = _HIDDEN_TAGS | _INLINE_TAGS | _BLOCK_TAGS
# An opening tag is not enough: plain texts mention "<div>", "List<int>" or "<ann@example.com>".
_MARKUP_PATTERN = re.compile(rf"</(?:{'|'.join(sorted(_TAGS))})>|<br ?/?>|<html[ >]", re.IGNORECASE)
_ENTITY_PATTERN = re.compile(r"&(?:#\d{1,7}|#x[0-9a-fA-F]{1,6}|[a-zA-Z]{2,8});")


class _TextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._is_hidden = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._is_hidden |= tag in _HIDDEN_TAGS
        if "@" in tag:  # an email address in angle brackets
            self.handle_data(self.get_starttag_text() or "")
        elif tag not in _INLINE_TAGS:
            self.parts.append(" ")

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden &= tag not in _HIDDEN_TAGS
        if tag not in _INLINE_TAGS:
            self.parts.append(" ")

    def handle_data(self, data: str) -> None:
        if not self._is_hidden:
            self.parts.append(data)


def reduce_html(text: str) -> str:
    """Return `text` without tags, scripts and styles, and with its entities decoded.

    Plain text, and markup that has no visible text, are returned unchanged.
    """
    if _MARKUP_PATTERN.search(text):
        extractor = _TextExtractor()
        # As in browsers, "<![" opens a comment. HTMLParser raises on an unknown keyword after it.
        extractor.feed(text.replace("<![", "<!_["))
        extractor.close()
        reduced = "".join(extractor.parts)
    else:
        reduced = _ENTITY_PATTERN.sub(lambda match: html.unescape(match.group()), text)
    return " ".join(reduced.split()) or text
