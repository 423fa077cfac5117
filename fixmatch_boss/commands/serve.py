"""The `serve` command."""

import logging
import os

import fixmatch_boss

log = logging.getLogger(__name__)


def run_command(
    *,
    train_dir: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    min_confidence: float | None = None,
    probabilities: bool = False,
    cache_dir: str | None = None,
) -> None:
    """Classify texts or images over HTTP, at POST /predict."""
    from threadpoolctl import threadpool_limits

    from fixmatch_boss.serving.server import TOKEN_VARIABLE, start_server

    run, token = fixmatch_boss.load(train_dir, cache_dir), os.environ.get(TOKEN_VARIABLE, "")
    with start_server(run, host, port, token, min_confidence, probabilities) as (server, address):
        if min_confidence is None:
            run.log_threshold()
        log.info("Serving at %s/predict", address)
        logging.disable(logging.WARNING)  # these would come with every request, and quote its texts
        with threadpool_limits(1, "blas"):  # its idle threads spin, on the encoders' cores
            server.run()
