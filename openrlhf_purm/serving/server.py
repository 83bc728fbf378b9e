"""Opens the port at once, and loads the models behind it."""

import logging
import resource
import socket
from concurrent.futures import Future
from threading import Thread

import uvicorn

from openrlhf_purm.errors import UserError
from openrlhf_purm.serving.app import Service, create_app
from openrlhf_purm.serving.config import ServeConfig

log = logging.getLogger(__name__)

BACKLOG = 8192


def raise_file_limit() -> None:
    """OpenRLHF opens a connection for every sample of a step at once, which is more than the usual 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * BACKLOG if hard == resource.RLIM_INFINITY else min(hard, 8 * BACKLOG)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def serve(config: ServeConfig) -> None:
    raise_file_limit()
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise UserError(f"cannot listen on --host {config.host} --port {config.port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    log.info(f"listening on http://{config.host}:{listener.getsockname()[1]}/get_reward")

    service: Future[Service] = Future()
    service.set_running_or_notify_cancel()  # So that a request that is given up cannot cancel it.
    server = uvicorn.Server(uvicorn.Config(create_app(service), backlog=BACKLOG, log_level="warning"))

    def load() -> None:
        try:
            from openrlhf_purm.serving.service import RewardService

            service.set_result(RewardService(config))
        except Exception as error:
            service.set_exception(error)
            server.should_exit = True

    Thread(target=load, daemon=True).start()
    server.run([listener])
    if service.done():
        service.result()
