"""The patched copy of OpenRLHF that runs without CUDA. It lives in the user's cache, never in site-packages."""

import hashlib
import logging
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.resources import files
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from openrlhf_purm.errors import require

log = logging.getLogger(__name__)

VERSION = "0.11.2"
SHA256 = "c969d70db03a70724c3d8a5a01186c6e0728bce624fb3dff95e39b5396acefa6"
# The wheel is pure Python, so the one whose hash is pinned serves every platform.
_DOWNLOAD = f"download openrlhf=={VERSION} --no-deps --python-version 3.11 --platform manylinux1_x86_64".split()


def prepare() -> Path:
    """Builds the copy if needed, and returns the folder to put on Python's path. Concurrent calls are safe."""
    patches = sorted(Path(str(files("openrlhf_purm_patches"))).glob("*.patch"))
    digest = hashlib.sha256(b"".join(patch.read_bytes() for patch in patches)).hexdigest()[:12]
    cache = Path(os.environ.get("PURM_CACHE") or user_cache_path("openrlhf-purm")).resolve()
    copy = cache / f"openrlhf-{VERSION}-{digest}"
    if not copy.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            if not copy.exists():
                _build(copy, cache / "scratch", patches)
    return copy


def _build(copy: Path, scratch: Path, patches: list[Path]) -> None:
    import patch_ng  # Imported here because a GPU node that receives this package through Ray may not have it.

    shutil.rmtree(scratch, ignore_errors=True)
    with zipfile.ZipFile(_wheel(scratch)) as wheel:
        wheel.extractall(scratch)
    source = scratch / f"openrlhf-{VERSION}.data" / "purelib"
    shutil.rmtree(source / "tests")  # It would shadow any other package of that name.
    for patch in patches:
        require(
            patch_ng.fromfile(str(patch)).apply(root=str(source)), f"{patch.name} does not apply to OpenRLHF {VERSION}"
        )
    source.rename(copy)
    shutil.rmtree(scratch)


def _wheel(folder: Path) -> Path:
    if given := os.environ.get("PURM_OPENRLHF_WHEEL"):
        wheel = Path(given)
    else:
        log.info(f"downloading OpenRLHF {VERSION}")
        pip = subprocess.run(
            [sys.executable, "-m", "pip", *_DOWNLOAD, "--dest", folder], capture_output=True, text=True
        )
        require(
            pip.returncode == 0,
            f"pip could not download OpenRLHF: {pip.stderr.strip().rpartition(os.linesep)[2]}\n"
            f"Run `pip {' '.join(_DOWNLOAD)}` elsewhere, and set PURM_OPENRLHF_WHEEL to the file",
        )
        (wheel,) = folder.glob("*.whl")
    found = hashlib.sha256(wheel.read_bytes()).hexdigest()
    require(found == SHA256, f"{wheel.name} has the SHA-256 {found}, and the release has {SHA256}")
    return wheel
