"""NLTK's WordNet reader, adapted to a plain WordNet database directory."""

import io
import threading
import warnings
from pathlib import Path
from typing import Any

import nltk
from nltk.corpus.reader.wordnet import WordNetCorpusReader

LEXICOGRAPHER_FILE_COUNT = 45


class WordNetReader(WordNetCorpusReader):
    """Thread-safe and English only. `Synset.lexname()` is the file's number in lexnames(5WN), as a string."""

    def __init__(self, directory: Path) -> None:
        nltk.data.path.append(str(directory))  # NLTK reads only registered directories
        self._directory = directory
        self._lock = threading.RLock()
        with warnings.catch_warnings(action="ignore"):  # warns that there is no multilingual data
            super().__init__(str(directory), None)
        rows = map(str.split, (directory / "cntlist.rev").read_text().splitlines())
        self._sense_counts = {key: int(count) for key, _, count in rows}

    def open(self, file: str) -> Any:
        """Open a database file. Debian's package has no `lexnames`, so that one is generated."""
        if file == "lexnames":
            return io.StringIO("".join(f"{index} {index} 0\n" for index in range(LEXICOGRAPHER_FILE_COUNT)))
        # A forked worker shares the offsets of open files with its parent, so the data stays in memory.
        return io.TextIOWrapper(io.BytesIO((self._directory / file).read_bytes()), encoding="utf-8")

    def map_wn(self, version: str = "wordnet") -> None:
        """Skip the mapping to NLTK's own copy of WordNet, which only multilingual lookups need."""

    def lemma_count(self, lemma: Any) -> int:
        """Return the frequency of a word sense in WordNet's tagged corpus."""
        return self._sense_counts.get(lemma.key(), 0)

    def synset_from_pos_and_offset(self, pos: str, offset: int) -> Any:
        """Read a synset. All threads share one stream position."""
        with self._lock:
            return super().synset_from_pos_and_offset(pos, offset)
