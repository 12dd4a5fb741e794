"""The options of a batch."""

from dataclasses import dataclass

from bcr_core.images.output import OutputOptions, OutputRequest
from bcr_core.pipelines.actions import PerturbationOptions
from bcr_core.runs.identity import get_verdict_identity


@dataclass(frozen=True)
class BatchOptions:
    """The options that apply to every image."""

    perturbation: PerturbationOptions | None  # None if no case is perturbed
    output: OutputRequest = OutputRequest()
    detector: str | None = None

    def get_request(self, output: OutputOptions) -> list[object]:
        """Return the user's options for one image as JSON. Defaults are excluded, so new options do not change it."""
        request: list[object] = [output.format, self.detector]
        if options := self.perturbation:
            model_ids = [options.spec.id, *(judge.id for judge in options.judges)]
            settings = options.settings.model_dump(mode="json", exclude_defaults=True)
            request = [model_ids, settings, output.format, options.prompts, options.cover, self.detector]
        return [*request, output.quality, output.max_side] if output.quality or output.max_side else request

    @property
    def revisions(self) -> list[object]:
        """The identities of the weights and the code, which can change while the request does not."""
        if not (options := self.perturbation):
            return [get_verdict_identity()]
        model_identities = [model.identity for model in (options.spec, *options.judges)]
        return [model_identities, options.settings.identity, get_verdict_identity()]
