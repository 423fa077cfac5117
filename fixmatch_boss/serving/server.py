"""POST /predict and GET /health."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import flask
from flask import request
from werkzeug.exceptions import Forbidden, HTTPException, Unauthorized

from fixmatch_boss.runs.report import read_audit_result
from fixmatch_boss.runs.run import Run
from fixmatch_boss.runs.thresholds import apply_threshold
from fixmatch_boss.serving.batching import Batcher
from fixmatch_boss.serving.request_items import read_items
from libml.backbones.embedder import Embedder
from libml.data.manifest import Manifest
from libml.errors import UserError
from libml.io.http import create_server, is_loopback
from libml.io.threads import count_usable_cores

TOKEN_VARIABLE = "FIXMATCH_BOSS_TOKEN"  # not a flag, which other users could read in `ps`
MAX_REQUEST_BYTES = 32 * 2**20
_MIN_TOKEN_LENGTH = 16
_REQUEST_THREADS = 32  # they only wait for the batcher, so they bound the requests in memory
RowPredictor = Callable[[list[Any]], list[dict[str, Any]]]


@contextlib.contextmanager
def start_server(
    run: Run,
    host: str,
    port: int,
    token: str = "",
    min_confidence: float | None = None,
    probabilities: bool = False,
) -> Iterator[tuple[Any, str]]:
    """Yield a server of `run` that is ready to run, and its address.

    Parameters
    ----------
    run : Run
    host : str
        Any but a loopback address needs a `token`.
    port : int
        0 takes a free one.
    token : str
        If not empty, /predict needs it as a bearer token.
    min_confidence, probabilities : as in `Run.predict`
    """
    if (token or not is_loopback(host)) and len(token) < _MIN_TOKEN_LENGTH:
        raise UserError(
            f"--host={host} needs a token: set {TOKEN_VARIABLE} to a secret of "
            f"{_MIN_TOKEN_LENGTH} characters or more."
        )
    predict_rows = _create_row_predictor(run, min_confidence, probabilities)
    with contextlib.ExitStack() as stack:
        batcher = Batcher(predict_rows, count_usable_cores())
        stack.callback(batcher.stop_threads)
        server = create_server(
            _create_app(run, batcher, token),
            *(host, port),
            threads=_REQUEST_THREADS,
            max_request_body_size=MAX_REQUEST_BYTES,  # refused by its header, before it is read
        )
        stack.callback(server.close)
        yield server, f"http://{f'[{host}]' if ':' in host else host}:{server.effective_port}"


def _create_row_predictor(
    run: Run, min_confidence: float | None, probabilities: bool
) -> RowPredictor:
    predictor, audit = run.predictor, read_audit_result(run.directory)
    if predictor.embedder:  # a cache would grow with every request, and keep a trace of it
        predictor.embedder = Embedder(predictor.embedder.encoders, cache_dir=None)
        for encoder in predictor.embedder.encoders:
            encoder.prepare_runtime()

    def predict_rows(items: list[Any]) -> list[dict[str, Any]]:
        names, contents = map(list, zip(*items, strict=True))
        (predictions,) = predictor.predict(Manifest(run.modality, names, contents))
        predictions = apply_threshold(predictions, audit, run.directory)
        predictions = predictions.with_min_confidence(min_confidence)
        columns = dataclasses.replace(
            predictions, has_probability_columns=probabilities
        ).to_columns()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    return predict_rows


def _create_app(run: Run, predict_rows: RowPredictor, token: str) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.json.sort_keys = False  # type: ignore[attr-defined]

    def check_access() -> None:
        if token:
            header = request.headers.get("Authorization", "").encode("latin-1")
            if not secrets.compare_digest(header, f"Bearer {token}".encode()):
                raise Unauthorized("Send the token in the header Authorization: Bearer TOKEN.")
        # A web page can make a browser send requests to loopback, under the page's own host name.
        elif not is_loopback(urlsplit(f"//{request.host}").hostname) or request.origin:
            raise Forbidden(f"Set {TOKEN_VARIABLE} to serve web pages and proxies.")

    @app.errorhandler(HTTPException)
    def format_error(error: HTTPException) -> tuple[dict[str, Any], int]:
        return {"error": error.description}, error.code or 500

    @app.errorhandler(UserError)
    def format_user_error(error: UserError) -> tuple[dict[str, Any], int]:
        return {"error": str(error)}, 400

    @app.get("/health")
    def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/predict")
    def predict_items() -> dict[str, Any]:
        check_access()
        items = read_items(request, run.modality.modality_name)
        return {"predictions": predict_rows(items) if items else []}

    return app
