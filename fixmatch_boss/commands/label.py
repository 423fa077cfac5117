"""The `label` command."""

import logging
import webbrowser
from pathlib import Path

log = logging.getLogger(__name__)


def run_command(
    *,
    project: str,
    unlabeled: str | None = None,
    labeled: str | None = None,
    from_run: str | None = None,
    class_names: str | None = None,
    use_names: bool | None = None,
    class_prior: str | None = None,
    ignore_class: str | None = None,
    balance: int | None = None,
    seed: int | None = None,
    arch: str | None = None,
    text_column: str | None = None,
    port: int = 0,
    browser: bool = True,
    cache_dir: str | None = None,
) -> None:
    """Label in a browser, while a model learns from each label and picks the next item."""
    flags = {name: value for name, value in locals().items() if name not in ("project", "browser")}
    from fixmatch_boss.app.launching import start_server
    from fixmatch_boss.app.project_files import LABELS

    directory = Path(project).expanduser()
    logging.getLogger("libml.io.progress").setLevel(logging.WARNING)  # the page shows the progress
    with start_server(directory, **flags) as (server, address):
        log.info("Label at %s", address)
        log.info("Every label is saved at once in %s. Ctrl-C stops the app.", directory / LABELS)
        if browser:
            webbrowser.open(address)
        server.run()
