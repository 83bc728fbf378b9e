"""Where our log lines go, in a command and in its Ray actors."""

import logging
import os


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("purm: %(message)s"))
    logger = logging.getLogger("openrlhf_purm")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
