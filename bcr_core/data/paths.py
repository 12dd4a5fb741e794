"""Resolve file names that were written on another file system."""

import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


def normalize_name(name: str) -> str:
    """Return `name` as Windows and macOS compare it: ignoring letter case and Unicode normalisation form."""
    return unicodedata.normalize("NFC", name).casefold()


class PathResolver:
    """Matches paths case-insensitively, and lists each directory once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def resolve_path(self, path: Path) -> Path:
        """Return the single existing path that equals `path` after `normalize_name`, or else `path`."""
        with suppress(OSError, ValueError):
            if not path.exists() and path.parent != path:
                matches = self._list_directory(self.resolve_path(path.parent)).get(normalize_name(path.name), [])
                if len(matches) == 1:
                    return matches[0]
        return path

    def _list_directory(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._listings:
            listing = self._listings[directory] = defaultdict(list)
            for child in directory.iterdir():
                listing[normalize_name(child.name)].append(child)
        return self._listings[directory]
