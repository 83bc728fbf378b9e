"""MkDocs hooks for the parts of the site that are not written in docs/.

The README, the changelog and the contributors' guide become pages. Any other file or folder of the repository that a
page links to gets a page under source/, so the same link works on a git host and in the site. The two reference pages
are filled in from the code.
"""

import io
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

import openrlhf_purm
from openrlhf_purm.cli.main import COMMANDS

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
ROOT_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
LANGUAGES = {".py": "python", ".sh": "bash", ".sbatch": "bash", ".yaml": "yaml", ".patch": "diff"}
"""The files that a folder's page links to, with their highlighting. It only names the others."""
RESULT_TYPES = ("model.score.Score", "reward.pipeline.Reward")
"""Not exported, but the exported classes return them."""

_CODE_BLOCK_OR_LINK = re.compile(r"^```.*?^```|\]\((?!\w+:)(?P<target>[^)#\s]+)", re.MULTILINE | re.DOTALL)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NOT_SEARCHED = "---\nsearch: {exclude: true}\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replaces each page by one whose links work in the site, and adds a page for whatever those links point to."""
    waiting = [*DOCS.glob("*.md"), *(ROOT / name for name in ROOT_PAGES)]
    done: set[Path] = set()
    while waiting:
        if (path := waiting.pop()) in done:
            continue
        done.add(path)
        markdown, linked = with_site_links(markdown_of(path), path)
        waiting += linked
        if original := files.get_file_from_path(site_path(path)):
            files.remove(original)
        files.append(File.generated(config, site_path(path), content=markdown))
    return files


def is_in_docs(path: Path) -> bool:
    """Whether MkDocs finds this file by itself. This module is in docs/ too, but mkdocs.yml excludes it."""
    return path.is_relative_to(DOCS) and path.suffix != ".py"


def site_path(path: Path) -> str:
    """Where a file or folder of the repository is in the site."""
    if is_in_docs(path):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix()
    return ROOT_PAGES.get(name, f"source/{name}.md")


def with_site_links(markdown: str, path: Path) -> tuple[str, list[Path]]:
    """The page with its links rewritten for the site, and the paths outside docs/ that it links to."""
    outside: list[Path] = []

    def rewrite(match: re.Match[str]) -> str:
        if not match["target"]:
            return match[0]
        target = (path.parent / match["target"]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            raise PluginError(f"{path.relative_to(ROOT)} links to {match['target']}, which is not in the repository")
        if not is_in_docs(target):
            outside.append(target)
        return "](" + posixpath.relpath(site_path(target), posixpath.dirname(site_path(path)) or ".")

    return _CODE_BLOCK_OR_LINK.sub(rewrite, markdown), outside


def markdown_of(path: Path) -> str:
    title = f"{_NOT_SEARCHED}# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        return title + "\n".join(folder_listing(path))
    text = path.read_text("utf-8")
    if path.suffix != ".md":
        return f"{title}````{LANGUAGES.get(path.suffix, 'text')}\n{text}````\n"
    reference = {DOCS / "commands.md": command_reference, DOCS / "python.md": python_reference}.get(path)
    return "\n\n".join([text, *reference()]) if reference else text


def folder_listing(folder: Path) -> Iterator[str]:
    for file in sorted(folder.rglob("*")):
        if file.is_file() and "__pycache__" not in file.parts:
            name = file.relative_to(folder).as_posix()
            yield f"- [`{name}`]({folder.name}/{name})" if file.suffix in LANGUAGES else f"- `{name}`"


def command_reference() -> Iterator[str]:
    for name, (module, summary) in COMMANDS.items():
        yield f"## purm {name}\n\n{summary.rstrip('.')}.\n\n```text\n{help_of(module)}\n```"


def help_of(module: str) -> str:
    """What the command's own parser prints for --help."""
    main = import_module(f"openrlhf_purm.cli.{module}").main
    with patch.dict(os.environ, COLUMNS="80"), redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        list(main(["--help"]) or ())
    if "usage: purm" not in printed.getvalue():
        raise PluginError(f"openrlhf_purm.cli.{module} printed no help")
    return _COLOUR.sub("", printed.getvalue()).strip()


def python_reference() -> Iterator[str]:
    """mkdocstrings reads the source without importing it, so it must be told which module defines each name."""
    for name in (*(f"{openrlhf_purm._HOMES[name]}.{name}" for name in openrlhf_purm.__all__), *RESULT_TYPES):
        yield f"::: openrlhf_purm.{name}"
