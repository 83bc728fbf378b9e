"""Lets transformers' Auto classes open our checkpoints, without importing transformers before the user does."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def register_with_transformers() -> None:
    if "transformers" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterTransformers())


def _register() -> None:
    # If our own model code is importing transformers, that code is only partly loaded at this point. It registers
    # itself when it finishes loading.
    if "openrlhf_purm.model" not in sys.modules:
        import_module("openrlhf_purm.model.reward_model")


class _AfterTransformers:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "transformers" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register
        return spec
