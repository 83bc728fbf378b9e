"""Settings for a command's own process. Importing the package changes none of them."""

import ctypes
import platform
import signal
import sys


def exit_on_sigterm() -> None:
    """So that scratch files are removed and child processes ended, as after Ctrl-C."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def keep_freed_memory() -> None:
    """glibc would hand each layer's tensors back to the kernel and fault them in again, at a sixth of a CPU's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
