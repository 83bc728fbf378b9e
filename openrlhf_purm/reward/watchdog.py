"""Ends a process whose model hangs or whose GPU fails, so that its supervisor can restart it."""

import faulthandler
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

log = logging.getLogger(__name__)


@contextmanager
def watchdog(seconds: float) -> Iterator[Callable[..., None]]:
    """Exits the process if a timer of `seconds` runs out. Yields a function that resets it, to call after each pass.

    A process has only one such timer, so only one thread may use this.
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
        log.exception("the GPU failed, so this process is exiting. Only a new process can use the GPU again")
        os._exit(1)
