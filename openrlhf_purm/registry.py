"""A registry of classes by name, which plugins can extend.

The keyword-only arguments of a class's `__init__` are its options.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.plugins import load_plugins


class Registry[T](dict[str, type[T]]):
    def __init__(self, flag: str, options_flag: str, entries: Mapping[str, type[T]]) -> None:
        """`flag` selects an entry on the command line, and `options_flag` sets its options. Errors quote both."""
        super().__init__(entries)
        self.flag, self.options_flag = flag, options_flag

    def register(self, name: str) -> Callable[[type[T]], type[T]]:
        """A decorator that adds a class from outside the package."""

        def add(entry: type[T]) -> type[T]:
            self[name] = entry
            return entry

        return add

    def find(self, name: str) -> type[T]:
        load_plugins()
        require(
            name in self,
            f"{self.flag} {name} is unknown. Choose from {', '.join(self)}, "
            "or name the file that defines it with --plugin",
        )
        return self[name]

    def defaults(self, name: str) -> dict[str, Any]:
        parameters = inspect.signature(self.find(name)).parameters.values()
        return {one.name: one.default for one in parameters if one.kind == one.KEYWORD_ONLY}

    def resolve(self, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns all of an entry's options with defaults filled in, so that a saved model is unaffected if they
        change."""
        resolved = self.defaults(name)
        for key, value in options.items():
            known = ", ".join(resolved) or "none"
            require(key in resolved, f"{self.options_flag}: {name} has no option `{key}`. It has: {known}")
            kind = type(resolved[key])
            require(
                kind in (bool, int, float, str),
                f"the default of {name}'s option `{key}` must be a number, a string or a bool",
            )
            try:
                resolved[key] = {"true": True, "false": False}[str(value).lower()] if kind is bool else kind(value)
            except (KeyError, ValueError):
                raise UserError(
                    f"{self.options_flag}: `{key}` must be of type {kind.__name__}, not {value!r}"
                ) from None
        return resolved

    def build(self, name: str, options: Mapping[str, Any], *arguments: Any) -> T:
        """Constructs an entry. A `ValueError` from its constructor is reported to the user as an invalid option."""
        try:
            return self.find(name)(*arguments, **self.resolve(name, options))
        except UserError:
            raise
        except ValueError as error:
            raise UserError(f"{self.options_flag}: {error}") from None
