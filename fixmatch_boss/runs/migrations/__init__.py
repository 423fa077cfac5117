"""Opening, resuming and identifying the runs of earlier releases. Their files are not rewritten."""

from typing import Any

from fixmatch_boss.config.resolution import restore_settings
from fixmatch_boss.config.settings import get_declared_defaults
from fixmatch_boss.runs.migrations import format_1

FORMAT_VERSION = 3


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored `config.json` with the settings that were added since it was written."""
    settings = restore_settings(config["settings"]).to_dict()
    return config | {"settings": settings, "value_ranges": config.get("value_ranges")}


def select_hashed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `settings` that enter a run's hash, in a fixed order.

    A setting added after format 1 counts only where it differs from its default.
    """
    defaults = get_declared_defaults()
    original = {name: settings[name] for name in format_1.SETTING_NAMES if name in settings}
    return original | {k: v for k, v in sorted(settings.items()) if v != defaults.get(k)}
