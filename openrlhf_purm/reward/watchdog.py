"""Ends a process whose model can no longer score, so that whatever supervises it starts another."""

import faulthandler
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

log = logging.getLogger(__name__)


@contextmanager
def watchdog(seconds: float) -> Iterator[Callable[..., None]]:
    """Yields a function that starts the time again, to be called after each pass of a model.

    A process has one timer, so only one thread may use this.
    """

    def restart(*_: object) -> None:
        faulthandler.dump_traceback_later(seconds, exit=True)  # It prints where every thread is stuck.

    restart()
    try:
        with exit_if_the_gpu_fails():
            yield restart
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def exit_if_the_gpu_fails() -> Iterator[None]:
    try:
        yield
    except torch.AcceleratorError:
        log.exception("the GPU failed, and only a new process can use it again")
        os._exit(1)
