"""Settings for a command's own process. Importing the package changes none of them."""

import ctypes
import platform
import signal
import sys


def exit_on_sigterm() -> None:
    """Turns SIGTERM into SystemExit, so that temporary files and child processes are cleaned up as after Ctrl-C."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory for reuse.

    By default it returns each layer's tensors to the kernel and then page-faults them in again, which takes about a
    sixth of the time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
