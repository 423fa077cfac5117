"""Opening or creating a project, and starting its server."""

import contextlib
import os
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fixmatch_boss.app.annotations import ClassInfo
from fixmatch_boss.app.export_worker import ExportWorker
from fixmatch_boss.app.model import LiveModel
from fixmatch_boss.app.project import Project
from fixmatch_boss.app.project_files import CLASSES
from fixmatch_boss.app.server import create_app
from fixmatch_boss.config.class_names import parse_descriptions
from fixmatch_boss.config.paths import get_cache_directory, require_outputs_outside
from fixmatch_boss.config.prior import parse_prior
from fixmatch_boss.config.settings import EmbeddingSettings
from fixmatch_boss.pipelines.backbones import (
    Backbones,
    infer_data_flags,
    make_arch_absolute,
    resolve_frozen_settings,
)
from fixmatch_boss.pipelines.inheritance import load_parent
from fixmatch_boss.pipelines.request import normalize_arguments
from fixmatch_boss.pipelines.user_data import open_user_data
from fixmatch_boss.runs.label_store import IGNORE, LabelStore
from fixmatch_boss.runs.report import PROJECT
from fixmatch_boss.runs.run import Run
from libml.data import user_data
from libml.data.labels import is_reserved_name, merge_spellings
from libml.errors import UserError
from libml.io.files import hold_lock, read_json, write_json
from libml.io.http import create_server
from libml.io.tables import read_table

PROJECT_FORMAT = 2
_DATA_SETTINGS = ("modality", "text_column")
_BACKBONE_SETTINGS = ("arch", "image_size", "max_tokens")
_LEARNER_SETTINGS = ("use_names", "balance", "seed", "class_prior")
_STORED_SETTINGS = (*_DATA_SETTINGS, *_BACKBONE_SETTINGS, *_LEARNER_SETTINGS)
_UNIFORM_PRIORS = ("even", "uniform")
_SERVER_THREADS = 8  # a browser opens six connections, and a label must not wait for thumbnails


@contextlib.contextmanager
def start_server(directory: Path, port: int = 0, **arguments: Any) -> Iterator[tuple[Any, str]]:
    """Yield a server on `port` that is ready to run, and its address.

    `directory` is the project's, and `arguments` are the other flags of the `label` command.
    """
    with open_project(directory, **arguments) as (project, model, export_worker):
        token = secrets.token_urlsafe(24)
        app = create_app(project, model, export_worker, token)
        server = create_server(app, "127.0.0.1", port, threads=_SERVER_THREADS)
        with contextlib.closing(server):
            yield server, f"http://127.0.0.1:{server.effective_port}/{token}/"


@contextlib.contextmanager
def open_project(
    directory: Path, **arguments: Any
) -> Iterator[tuple[Project, LiveModel, ExportWorker]]:
    """Lock the project in `directory`, import what `arguments` name, and start its model."""
    flags = normalize_arguments(arguments)
    cache_dir = get_cache_directory(flags.pop("cache_dir", None))
    parent = load_parent(flags.pop("from_run", None), cache_dir)
    config = _read_config(directory)
    if not (pool_path := flags.pop("unlabeled", None) or config.get("unlabeled")):
        if not parent:
            raise UserError("A new project needs --unlabeled, or a run to go --from.")
        pool_path = parent.get_source_path("unlabeled")
    pool_path = Path(os.path.abspath(os.path.expanduser(pool_path)))
    sources: dict[str, Any] = {"unlabeled": pool_path}
    sources |= {"labeled": flags.pop("labeled")} if "labeled" in flags else {}
    require_outputs_outside(sources.values(), project=directory, cache_dir=cache_dir)
    defaults = {name: config[name] for name in _STORED_SETTINGS if config.get(name) is not None}
    if parent and not (directory / PROJECT).exists():
        defaults = _inherit_settings(parent)
    if "arch" in flags and make_arch_absolute(flags["arch"]) != defaults.get("arch"):
        defaults = {k: v for k, v in defaults.items() if k not in _BACKBONE_SETTINGS}
    ignore_class = flags.pop("ignore_class", None) or (parent and parent.ignore_class) or IGNORE
    named_classes = parse_descriptions(
        parent.config["settings"].get("class_names") if parent else None
    )
    named_classes |= parse_descriptions(flags.get("class_names"))
    flags = defaults | flags

    # The project's other classes are applied on import, so that renaming one changes no digest.
    known_classes = [ignore_class, *filter(is_reserved_name, _read_class_names(directory))]
    data = open_user_data(sources, flags, parent, cache_dir, known_classes=known_classes)
    if data.pool.modality.modality_name == "embedding":
        raise UserError(
            "The app cannot display embeddings. Label the images or texts themselves, or run "
            "suggest for a table to fill in."
        )
    settings = resolve_frozen_settings(flags | infer_data_flags(data.pool, flags))
    # The classes change in the app, so names and prior weights are kept with each class.
    prior = settings.class_prior
    stored = {name: getattr(settings, name) for name in _STORED_SETTINGS}
    stored |= {"arch": make_arch_absolute(settings.arch)}
    stored |= {"class_prior": prior if prior in _UNIFORM_PRIORS else None}
    settings = resolve_frozen_settings(stored)
    config |= stored | {"format_version": PROJECT_FORMAT, "unlabeled": str(pool_path)}
    with hold_lock(directory / ".lock", f"{directory} is open in another terminal. Use its page."):
        write_json(directory / PROJECT, config)
        project = Project(directory, data.pool.with_fitted_modality(), pool_path.name)
        # The same command again must not bring back what has since been changed in the app.
        tags = [*(data.labeled.labels or ()), repr(named_classes)]
        if (digest := user_data.compute_fingerprint(data.labeled.ids, tags)) not in config[
            "imported"
        ]:
            classes = {name: ClassInfo(text) for name, text in named_classes.items()}
            store = _map_ignore_class(data.label_store, ignore_class)
            project.import_annotations(
                _match_spellings(store, project.annotations.classes), classes
            )
            config["imported"].append(digest)
        if prior and prior != config.get("imported_prior"):
            project.set_class_weights(_parse_weights(prior, sorted(project.annotations.classes)))
            config["imported_prior"] = prior
        write_json(directory / PROJECT, config)
        model = LiveModel(project, settings, lambda: Backbones(settings, "auto", cache_dir))
        train_flags = _select_train_flags(settings) | {
            "unlabeled": pool_path,
            "cache_dir": cache_dir,
        }
        model.start_threads()
        try:
            yield project, model, ExportWorker(project, model, train_flags)
        finally:
            model.stop_threads()


def _read_config(directory: Path) -> dict[str, Any]:
    """Format 1 differs only in lacking settings, and in its tables' missing columns."""
    if (directory / PROJECT).exists():
        config = read_json(directory / PROJECT)
        if config.get("format_version") not in range(1, PROJECT_FORMAT + 1):
            raise UserError(f"{directory} is from a later release. Upgrade to open it.")
        return config
    if directory.is_file() or any(directory.glob("[!.]*")):
        raise UserError(f"{directory} holds other files, not a project. Choose another --project.")
    return {"imported": []}


def _inherit_settings(parent: Run) -> dict[str, Any]:
    names = [*_DATA_SETTINGS, "seed", "class_prior"]
    if parent.settings.has_backbone:
        names += [*_BACKBONE_SETTINGS, "use_names"]
    if type(parent.settings) is EmbeddingSettings:  # elsewhere it balances pseudo-labels
        names.append("balance")
    return {name: value for name, value in parent.settings.to_dict().items() if name in names}


def _select_train_flags(settings: EmbeddingSettings) -> dict[str, Any]:
    flags = {name: getattr(settings, name) for name in _STORED_SETTINGS}
    # An explicit --use_names would be refused for a backbone that reads no text.
    return flags | {"use_names": None if settings.use_names else False}


def _map_ignore_class(store: LabelStore, ignore_class: str) -> LabelStore:
    if ignore_class != IGNORE and any(record.label == IGNORE for record in store.records):
        raise UserError(f"In the app, {IGNORE} is for items of no class. Rename that class first.")
    return store.rename_class(ignore_class, IGNORE)


def _read_class_names(directory: Path) -> list[str]:
    path = directory / CLASSES
    return [row[0] for row in read_table(path, [["name"]]).rows] if path.exists() else []


def _match_spellings(store: LabelStore, class_names: Collection[str]) -> LabelStore:
    for name in {record.label for record in store.records}:
        store = store.rename_class(name, merge_spellings([name], class_names)[0])
    return store


def _parse_weights(prior: str, classes: list[str]) -> dict[str, float]:
    if prior in _UNIFORM_PRIORS:
        return {}
    return dict(zip(classes, parse_prior(prior, classes).tolist(), strict=True))
