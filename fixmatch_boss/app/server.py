"""The app's HTTP server. Every URL starts with a secret token."""

import errno
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import flask
from flask import Response, request

from fixmatch_boss.app import item_views, quality_views, views
from fixmatch_boss.app.export_worker import ExportWorker
from fixmatch_boss.app.model import LiveModel
from fixmatch_boss.app.project import ActionResult, Project, change_origin
from fixmatch_boss.config.messages import format_parameters_as_flags
from libml.errors import UserError
from libml.io.http import is_loopback

_STATIC = Path(__file__).with_name("static")
_PREVIEW_SIZES = {"small": 224, "large": 1600}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
_REPORT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; sandbox"


def create_app(
    project: Project, model: LiveModel, export_worker: ExportWorker, token: str
) -> flask.Flask:
    """Return the WSGI app, which serves only loopback requests whose path starts with `token`."""
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = 32 << 20
    page = flask.Blueprint("page", __name__, url_prefix=f"/{token}")

    @app.before_request
    def check_request() -> tuple[str, int] | None:
        host, request_token = request.headers.get("Host", ""), request.path.split("/")[1]
        is_local = is_loopback(urlsplit(f"//{host}").hostname)  # any port: a tunnel may use another
        is_same_origin = request.headers.get("Origin", f"http://{host}") == f"http://{host}"
        if (
            is_local
            and is_same_origin
            and secrets.compare_digest(request_token.encode(), token.encode())
        ):
            change_origin.set(request.args.get("origin", ""))
            return None
        return "Open the address that `fixmatch-boss label` printed.", 403

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.setdefault("Content-Security-Policy", _POLICY)
        response.headers.setdefault("Cache-Control", "no-store")
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    def handle_error(error: Exception) -> tuple[dict[str, str], int]:
        if isinstance(error, OSError):
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = "The disk is full. Free some space" if is_full else error.strerror
            return {"error": f"{cause}."}, 507
        return {"error": format_parameters_as_flags(error)}, 400

    def get_state() -> dict[str, Any]:
        """`stamp` changes whenever the rest would, so that an idle page costs nothing."""
        finish = export_worker.get_status()
        versions = (
            change_origin.get(),
            project.version,
            model.snapshot.version,
            model.processed_count,
            model.error_message,
            finish,
        )
        stamp = f"{hash(repr(versions)):x}"
        if request.args.get("stamp") == stamp:
            return {"stamp": stamp}
        return {
            "stamp": stamp,
            "version": project.version,
            "origin": change_origin.get(),
            "finish": finish,
        } | views.build_overview(project, model)

    page.get("/state")(get_state)

    @page.get("/")
    @page.get("/<name>")
    def serve_static_file(name: str = "index.html") -> Response:
        return flask.send_from_directory(
            _STATIC, name, mimetype=_MEDIA_TYPES.get(Path(name).suffix)
        )

    @page.get("/grid")
    def get_grid() -> dict[str, Any]:
        view, query = request.args["view"], request.args.get("query", "")
        return item_views.build_grid(project, model, view, query)

    page.get("/classes", endpoint="classes")(
        lambda: quality_views.describe_classes(project, model.snapshot.fit)
    )
    page.get("/acceptance", endpoint="acceptance")(
        lambda: quality_views.describe_acceptance(project, model.snapshot)
    )
    page.get("/runs")(export_worker.list_runs)

    @page.get("/items/<item>")
    def get_item(item: str) -> dict[str, Any]:
        index = item_views.parse_item(project, item)
        cells = item_views.read_cells(project, index)
        return item_views.describe_item(project, model.snapshot.fit, index) | {"cells": cells}

    @page.get("/items/<item>/<any(small, large):size>")
    def get_preview(item: str, size: str) -> Response:
        source, modality = (
            project.get_source(item_views.parse_item(project, item)),
            project.pool.modality,
        )
        if isinstance(source, Path) and not source.is_file():
            flask.abort(404)
        content = modality.render_item(source, _PREVIEW_SIZES[size])
        return Response(
            content, mimetype=modality.media_type, headers={"Cache-Control": "private, max-age=600"}
        )

    @page.get("/download/<kind>")
    def download_file(kind: str) -> Response:
        path = export_worker.get_download_path(kind, request.args.get("run", type=int))
        response = flask.send_file(path.absolute(), as_attachment=kind != "report")
        response.headers["Content-Security-Policy"] = _REPORT_POLICY + " allow-downloads"
        return response

    actions: dict[str, Any] = {
        "label": lambda labels, selection="browsing", **options: project.set_labels(
            dict(labels), selection, **options
        ),
        "answer": project.set_audit_answer,
        "skip": project.skip_item,
        "restore-skipped": project.restore_skipped_items,
        "revert": project.revert_change,
        "add-classes": project.add_classes,
        "edit-class": project.edit_class,
        "merge-classes": project.merge_classes,
        "remove-class": project.remove_class,
        "dismiss-warning": project.dismiss_warning,
        "set-target": project.set_target_precision,
        "write-run": export_worker.write_run,
        "finetune": export_worker.finetune_run,
        "write-output": export_worker.write_output,
    }

    @page.post("/do/<action>")
    def run_action(action: str) -> dict[str, Any]:
        try:
            result = actions[action](**request.get_json()) or ActionResult("")
        except (LookupError, TypeError, ValueError, AttributeError):
            flask.abort(400)
        return get_state() | {"result": result._asdict()}

    app.register_blueprint(page)
    return app
