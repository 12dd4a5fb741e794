"""Studies, which expand a method into variants with different settings."""

from collections.abc import Callable, Sequence

from bcr_core.errors import InputError
from bcr_core.experiments.bench.methods import BenchMethod, ExternalMethod, parse_methods
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import MethodOptions, check_through_applies, check_weights_apply
from bcr_core.models.loading.catalogue import ModelSpec

EPS_LEVELS = (4, 8, 16, 32, 51)  # out of 255
# By study. VIP has one loss term by default, so the ablation keeps it as the baseline of the paper's Table 3.
DEFAULT_METHODS = {"ablation": "bcr,vip", "layers": "bcr", "eps": "bcr,bcr-plus"}


def select_methods(
    raw_methods: str | None, study: str | None, spec: ModelSpec, options: MethodOptions
) -> list[BenchMethod]:
    """Return the variants to run for the values of `--methods` and `--study`."""
    if study is not None and study not in STUDIES:
        raise InputError(f"Unknown --study {study!r}; use one of {', '.join(STUDIES)}.")
    if raw_methods is None:
        raw_methods = DEFAULT_METHODS[study] if study else ",".join(reversed(METHODS))
    methods = parse_methods(raw_methods, spec, options)
    check_weights_apply(options.weights, [method.settings for method in methods])
    check_through_applies(options.through, [method.settings for method in methods])
    return _apply_study(study, methods, spec) if study else methods


def _apply_study(study: str, methods: Sequence[BenchMethod], spec: ModelSpec) -> list[BenchMethod]:
    """Return each method's variants. Methods that `study` cannot vary are kept unchanged."""
    variants_by_name = {method.name: STUDIES[study](method, spec) for method in methods if _is_configurable(method)}
    if not any(variants_by_name.values()):
        names = ", ".join(method.name for method in methods)
        raise InputError(f"--study {study} would change nothing in {names}; add a method that it varies, such as bcr.")
    return [variant for method in methods for variant in variants_by_name.get(method.name) or [method]]


def _is_configurable(method: BenchMethod) -> bool:
    return bool(method.settings.steps) and not isinstance(method, ExternalMethod)


def _build_ablation_variants(method: BenchMethod, spec: ModelSpec) -> list[BenchMethod]:
    """Return `method`, then one variant per nonzero loss term, with that term's weight set to 0."""
    settings = method.settings
    registered = METHODS[settings.method]
    weights = settings.config.weights
    for term in registered.terms:
        if registered.config.weights[term] and not weights[term]:
            raise InputError(f"Ablating {term} would change nothing, since --weight sets it to 0; omit that weight.")
    terms = [term for term in registered.terms if weights[term]]
    if len(terms) < 2:
        return []
    return [method, *(BenchMethod(f"{method.name} without {term}", settings.with_weight(term, 0)) for term in terms)]


def _build_layer_variants(method: BenchMethod, spec: ModelSpec) -> list[BenchMethod]:
    config = method.settings.config
    if "layers" not in type(config).model_fields:
        return []
    variants = []
    for preset, layers in reversed(spec.presets.items()):
        settings = method.settings.model_copy(update={"config": config.model_copy(update={"layers": layers})})
        variants.append(BenchMethod(f"{method.name} {preset}", settings))
    return variants


def _build_eps_variants(method: BenchMethod, spec: ModelSpec) -> list[BenchMethod]:
    return [
        BenchMethod(f"{method.name} {levels}/255", method.settings.model_copy(update={"eps": levels / 255}))
        for levels in EPS_LEVELS
    ]


STUDIES: dict[str, Callable[[BenchMethod, ModelSpec], list[BenchMethod]]] = {
    "ablation": _build_ablation_variants,
    "layers": _build_layer_variants,
    "eps": _build_eps_variants,
}
