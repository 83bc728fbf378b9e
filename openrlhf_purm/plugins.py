"""Runs the Python files that a user names."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from openrlhf_purm.errors import require


def load_attribute(path: str, name: str) -> Any:
    require(Path(path).is_file(), f"{path} does not exist")
    spec = spec_from_file_location(f"purm_plugin_{Path(path).stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    require(hasattr(module, name), f"{path} must define `{name}`")
    return getattr(module, name)
