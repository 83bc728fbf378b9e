"""Short digests that tell whether a run's data or models have changed since it began."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_BLOCK, _BLOCKS = 2**16, 512


def of_values(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=str).encode())
    return digest.hexdigest()[:32]


def of_model(name: str) -> str:
    """Hashes the safetensors files in a model's folder, or the name itself for a model on the Hugging Face Hub.

    For speed, a file over 32 MiB is sampled: 512 evenly spaced blocks of 64 KiB are read.
    """
    folder, digest = Path(name), hashlib.sha256()
    if not folder.is_dir():
        return of_values([name])
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:32]
