"""Version 1 of the backbone file: its weight names and tower fields, and their migration."""

from typing import Any

# Keyed by the version 1 name. A weight name is a sequence of components joined by dots.
_NAME_COMPONENTS = {
    "embed": "patch_embed",
    "words": "token_embed",
    "distances": "rel_pos_bias",
    "mix": "out_proj",
    "widen": "fc1",
    "narrow": "fc2",
}
_VERSION_1_COMPONENTS = {new: old for old, new in _NAME_COMPONENTS.items()}
_TOWER_FIELDS = {
    "side": "image_size",
    "patch": "patch_size",
    "deviation": "std",
    "length": "max_tokens",
    "texture_blocks": "intermediate_layers",
    "heads": "head_count",
}


def migrate_weight_name(name: str) -> str:
    """Return the current name of the version 1 weight `name`."""
    return ".".join(_NAME_COMPONENTS.get(part, part) for part in name.split("."))


def get_version_1_name(name: str) -> str:
    """Return the version 1 name of the weight `name`; the inverse of `migrate_weight_name`."""
    return ".".join(_VERSION_1_COMPONENTS.get(part, part) for part in name.split("."))


def migrate_tower_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the version 1 JSON object `fields`, with its keys renamed at every depth."""
    return {
        _TOWER_FIELDS.get(key, key): migrate_tower_fields(value)
        if isinstance(value, dict)
        else value
        for key, value in fields.items()
    }
