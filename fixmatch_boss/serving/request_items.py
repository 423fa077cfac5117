"""The items in a request's body. None of them is ever taken for a path or an address."""

import base64
import json
from typing import Any

import numpy as np
from flask import Request
from werkzeug.exceptions import BadRequest, RequestEntityTooLarge, UnsupportedMediaType

from libml.backbones.identity import serialize_vector

MAX_ITEM_COUNT = 500  # about two minutes of images on a laptop


def read_items(request: Request, modality_name: str) -> list[tuple[str, Any]]:
    """Return the name and the content of each item: a text, an image's bytes or an embedding.

    An item of the wrong type becomes an empty one, which is reported as unreadable.
    """
    file_names: list[str | None] = []
    if request.is_json:
        values = _read_json_values(request.get_data(), modality_name)
        contents = [_CONVERTERS[modality_name](value) for value in values]
    elif modality_name == "image" and request.mimetype == "multipart/form-data":
        if not (files := [file for _, file in request.files.items(multi=True)]):
            raise BadRequest("The form has no file. Attach the images themselves, not their paths.")
        file_names, contents = [file.filename for file in files], [file.read() for file in files]
    elif modality_name == "image":
        contents = [request.get_data()]
    elif modality_name == "text" and request.mimetype == "text/plain":
        contents = [_decode_text(request)]
    else:
        alternative = " or text/plain" * (modality_name == "text")
        raise UnsupportedMediaType(f"Set Content-Type to application/json{alternative}.")
    if len(contents) > MAX_ITEM_COUNT:
        raise _create_count_error()
    names = file_names or [None] * len(contents)
    return [(names[index] or str(index), content) for index, content in enumerate(contents)]


def _read_json_values(body: bytes, key: str) -> list[Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON ({error}).") from None
    match fields:
        case dict() if fields.keys() == {key}:
            return [fields[key]]
        case dict() if fields.keys() == {f"{key}s"} and isinstance(fields[f"{key}s"], list):
            if len(fields[f"{key}s"]) > MAX_ITEM_COUNT:
                raise _create_count_error()
            return fields[f"{key}s"]
    raise BadRequest(f'The body must be {{"{key}": ...}} or {{"{key}s": [...]}}.')


def _create_count_error() -> RequestEntityTooLarge:
    return RequestEntityTooLarge(f"A request may have {MAX_ITEM_COUNT} items. Send several.")


def _decode_text(request: Request) -> str:
    charset = request.mimetype_params.get("charset", "utf-8")
    try:
        return request.get_data().decode(charset).removeprefix("\ufeff")
    except (ValueError, LookupError):
        raise BadRequest(
            f"The body is not {charset} text. Name its charset in Content-Type."
        ) from None


def _convert_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _convert_image(value: Any) -> bytes:
    try:
        return base64.b64decode(value.rpartition(";base64,")[2])  # also of a data URL
    except (ValueError, AttributeError):
        return b""


def _convert_embedding(value: Any) -> str:
    is_vector = isinstance(value, list) and value and all(type(x) in (int, float) for x in value)
    try:
        return serialize_vector(np.array(value, float)) if is_vector else ""
    except OverflowError:
        return ""


_CONVERTERS = {"text": _convert_text, "image": _convert_image, "embedding": _convert_embedding}
