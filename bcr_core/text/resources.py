"""Loads spaCy's English pipeline and WordNet: an installed copy, or else a download into the user's cache."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from bcr_core.errors import LoadError

PARSER_PACKAGE = "en_core_web_sm"
SYSTEM_WORDNET_DIRECTORY = Path("/usr/share/wordnet")  # Debian's wordnet-base


class Archive(NamedTuple):
    """A published archive, and the directory in it that holds the data."""

    description: str
    url: str
    sha256: str
    data_directory: str


PARSER_ARCHIVE = Archive(
    "spaCy's English model",
    "https://github.com/explosion/spacy-models/releases/download/en_core_web_sm-3.8.0/"
    "en_core_web_sm-3.8.0-py3-none-any.whl",
    "1932429db727d4bff3deed6b34cfc05df17794f4a52eeb26cf8928f7c1a0fb85",
    "en_core_web_sm/en_core_web_sm-3.8.0",
)
WORDNET_ARCHIVE = Archive(
    "WordNet",
    "https://wordnetcode.princeton.edu/3.0/WordNet-3.0.tar.gz",
    "640db279c949a88f61f851dd54ebbb22d003f8b90b85267042ef85a3781d3a52",
    "WordNet-3.0/dict",
)


def load_resources() -> None:
    """Load the parser and WordNet now, so that a failed download raises `LoadError` before a long job starts."""
    load_wordnet()
    load_parser()


@cache
def load_parser() -> Any:
    """Return spaCy's English pipeline, without the components that nothing here reads."""
    import spacy

    source = PARSER_PACKAGE if importlib.util.find_spec(PARSER_PACKAGE) else fetch_archive(PARSER_ARCHIVE)
    return spacy.load(source, exclude=["ner", "senter", "lemmatizer"])


@cache
def load_wordnet() -> Any:
    """Return NLTK's reader of WordNet 3.0."""
    from bcr_core.text.wordnet_reader import WordNetReader

    is_installed = (SYSTEM_WORDNET_DIRECTORY / "data.noun").exists()
    return WordNetReader(SYSTEM_WORDNET_DIRECTORY if is_installed else fetch_archive(WORDNET_ARCHIVE))


def fetch_archive(archive: Archive) -> Path:
    """Return the archive's data directory in the user's cache. Only the first call uses the network."""
    import pooch
    from filelock import FileLock

    cache_directory = Path(pooch.os_cache("bcr-studio"))
    file_name = archive.url.rpartition("/")[2]
    extract_directory = cache_directory / f"{file_name}.extracted"
    completion_marker = extract_directory / ".complete"
    if not completion_marker.exists():
        extractor = pooch.Unzip if file_name.endswith(".whl") else pooch.Untar
        try:
            cache_directory.mkdir(parents=True, exist_ok=True)
            with FileLock(cache_directory / f"{file_name}.lock"):
                path = pooch.retrieve(archive.url, archive.sha256, file_name, cache_directory)
                if not completion_marker.exists():
                    # The action "download" overwrites the files of an interrupted extraction.
                    extractor(extract_dir=extract_directory.name)(path, "download", None)
                    completion_marker.touch()
        except (OSError, ValueError) as error:  # ValueError: a checksum mismatch
            raise LoadError(
                f"{archive.description} could not be downloaded ({type(error).__name__}); check the network "
                f"connection, or save {archive.url} in {cache_directory}."
            ) from error
    return extract_directory / archive.data_directory
