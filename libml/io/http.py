"""Listening for HTTP requests, and telling local ones from remote ones."""

import contextlib
import ipaddress
import logging
import socket
from typing import Any

import waitress

from libml.errors import ParameterError


def is_loopback(host: str | None) -> bool:
    """Return whether `host`, a name or an IP address, always means this machine."""
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def create_server(application: Any, host: str, port: int, **options: Any) -> Any:
    """Return a waitress server of the WSGI `application`, bound to one address of `host`."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # waiting requests are normal
    try:
        address = host if ":" in host else socket.gethostbyname(host)
        return waitress.create_server(application, host=address, port=port, **options)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ParameterError("`port`=%d cannot be used on %s (%s).", port, host, cause) from None
