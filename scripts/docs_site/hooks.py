"""What MkDocs does beyond docs/: the README, the op reference, quotations and linked source."""

from __future__ import annotations

import posixpath
import re
import sys
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

sys.path.append(str(Path(__file__).parent))

import op_reference
from quotations import ROOT, fenced, with_quotations

OUTSIDE = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
_LINK = re.compile(r"(?<=\]\()(?![a-z]+:|#)([^)#\s]+)")
_CODE = re.compile(r"(^ *```.*?^ *```$|`[^`\n]*`)", re.MULTILINE | re.DOTALL)


def on_files(files: Files, config: Any) -> Files:
    pages = {page: (ROOT / name).read_text("utf-8") for name, page in OUTSIDE.items()}
    written = {each.src_uri: each.content_string for each in files.documentation_pages()}
    for page, text in (pages | written).items():
        for target in _LINK.findall(_CODE.sub("", text)):
            path = _in_repository(page, target)
            if (name := _on_site(path)).startswith("source/") and (ROOT / path).exists():
                pages[name] = _source_page(path)
    for name, text in (pages | op_reference.pages()).items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **others: Any) -> str:
    """Links are written for the repository, and are turned into those of the site."""
    name = page.file.src_uri
    if name.startswith(("source/", "ops/")):
        return markdown

    def relinked(link: re.Match[str]) -> str:
        target = _on_site(_in_repository(name, link[0]))
        return posixpath.relpath(target, posixpath.dirname(name) or ".")

    try:
        markdown = with_quotations(markdown, ROOT / _in_repository(name, "."))
    except (LookupError, OSError) as error:
        raise PluginError(f"{name}: {error}") from error
    parts = _CODE.split(markdown)
    parts[::2] = [_LINK.sub(relinked, prose) for prose in parts[::2]]
    return "".join(parts)


def _in_repository(page: str, target: str) -> str:
    folder = "" if page in OUTSIDE.values() else posixpath.dirname(f"docs/{page}")
    return posixpath.normpath(posixpath.join(folder, target))


def _on_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return OUTSIDE.get(path, f"source/{path}.md")


def _source_page(path: str) -> str:
    source = ROOT / path
    if source.is_dir():
        files = (each for each in sorted(source.rglob("*.*")) if "__pycache__" not in each.parts)
        text = "\n".join(each.relative_to(source).as_posix() for each in files)
    else:
        text = source.read_text("utf-8")
    return f"---\nsearch:\n  exclude: true\n---\n\n# {path}\n\n{fenced(text, source)}\n"
