"""Starts the server. The port opens immediately, and the models load in the background."""

import logging
import os
import resource
import signal
import socket
from concurrent.futures import Future
from ipaddress import ip_address
from threading import Thread
from typing import Any

import uvicorn

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.serving.app import create_app
from openrlhf_purm.serving.config import ServeConfig

log = logging.getLogger(__name__)

BACKLOG = 8192
DRAIN_SECONDS = 180
"""How long shutdown waits for pending requests. OpenRLHF times a request out after 180 seconds anyway."""


def raise_file_limit() -> None:
    """Raises the limit on open files. OpenRLHF opens one connection per sample, which can exceed the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * BACKLOG if hard == resource.RLIM_INFINITY else min(hard, 8 * BACKLOG)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def serve(config: ServeConfig) -> None:
    """Runs the server. After SIGTERM, it answers the pending requests and returns."""
    raise_file_limit()
    token = os.environ.get("PURM_TOKEN", "").strip() or None
    listener = _listen(config.host, config.port, token)
    service: Future[Any] = Future()
    service.set_running_or_notify_cancel()  # A running future cannot be cancelled by an abandoned request.
    app = create_app(service, config.limit, token)
    server = uvicorn.Server(
        uvicorn.Config(app, backlog=BACKLOG, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
    )
    # uvicorn handles the signal while it runs, and then raises it again.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    log.info(f"listening on http://{config.host}:{listener.getsockname()[1]}/get_reward")

    def load() -> None:
        try:
            from openrlhf_purm.serving.service import RewardService

            service.set_result(RewardService(config))
        except Exception as error:
            service.set_exception(error)
            server.should_exit = True

    Thread(target=load, daemon=True).start()
    try:
        server.run([listener])
    finally:
        if service.done():
            service.result().save_state()


def _listen(host: str, port: int, token: str | None) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first.
        require(
            token or ip_address(address[0]).is_loopback,
            f"--host {host} accepts connections from other machines, so it needs a token. Set PURM_TOKEN to the same "
            "secret for this server and for OpenRLHF",
        )
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise UserError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
