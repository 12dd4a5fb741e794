"""Comparison of a target's signs with the same judge's answers about the control, in which the regions are removed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.evidence import Sign
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.models.answerer import Answerer
from bcr_core.text.mentions import find_mentions

# In log-odds above the control's P(yes). The gap between the two keeps noise from turning a leak into an inference.
LEAK_MARGIN = 0.25  # above which a yes about the saved file is a leak
INFORMATIVE_MARGIN = 1.0  # above which a yes about the original comes from the regions
MIN_PROBABILITY = 1e-4  # an endpoint's P(yes) is exactly 0 or 1


@dataclass(frozen=True)
class Control:
    """One judge's view of the control for one target. It is encoded and queried only for the signs that need it."""

    answerer: Answerer
    get_responses: Callable[[], ResponseCache]
    target: TargetAttributes
    open_prompts: Mapping[str, int]

    def filter_explained(self, signs: Sequence[Sign], margin: float = LEAK_MARGIN) -> list[Sign]:
        """Return the `signs` that the control gives too: in an open answer, or as a yes at most `margin` weaker."""
        if not signs:
            return []
        open_prompts = self.open_prompts if any(sign.p_yes is None for sign in signs) else {}
        questions = [sign.prompt for sign in signs if sign.p_yes is not None]
        query_model(self.answerer, [self.get_responses()], open_prompts, questions)
        return [sign for sign in signs if self._is_explained(sign, margin)]

    def has_informative_sign(self, original_signs: Sequence[Sign], has_inferred: bool) -> bool:
        """Return whether any of `original_signs` is stronger than the control's.

        An open answer that names the target needs no comparison, unless the saved file has inferred signs.
        """
        if any(sign.kind == "text" or not (sign.is_inferable or has_inferred) for sign in original_signs):
            return True
        yes_signs = [sign for sign in original_signs if sign.p_yes is not None]
        open_signs = [sign for sign in original_signs if sign.p_yes is None]  # last, because decoding is slower
        return any(self.filter_explained(signs, INFORMATIVE_MARGIN) != signs for signs in (yes_signs, open_signs))

    def _is_explained(self, sign: Sign, margin: float) -> bool:
        responses = self.get_responses()
        if sign.p_yes is not None:
            control_p_yes = responses.get_p_yes(sign.prompt)
            return control_p_yes is not None and _compute_logit(sign.p_yes) - _compute_logit(control_p_yes) <= margin
        if sign.kind == "name":
            return bool(find_mentions(responses.get_text(sign.prompt), self.target.label))
        details = (detail for detail in self.target.details if str(detail) == sign.key)
        return all(detail.is_leaked_in(responses.get_texts(self.open_prompts)) for detail in details)


def _compute_logit(probability: float) -> float:
    return math.log(max(probability, MIN_PROBABILITY) / max(1 - probability, MIN_PROBABILITY))
