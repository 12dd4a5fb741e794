"""The evaluation's part of a stored row's key."""

import json

from bcr_core import files
from bcr_core.evaluation import verdict
from bcr_core.text import prompts


def get_verdict_identity() -> str:
    """Return a hash of `verdict.REVISION` and the values of the prompt constants.

    Names, paths and docstrings do not affect it. Increment `verdict.REVISION` when a verdict or a score can change.
    """
    values = [value for name, value in vars(prompts).items() if name.isupper() and not name.startswith("_")]
    return files.hash_values(verdict.REVISION, sorted(json.dumps(value, sort_keys=True) for value in values))
