"""BCR+'s hyperparameters, and the two reaches as two configs. Importing this does not import torch."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from bcr_core.attack.configs import BatchConfig, CropConfig, SharingConfig
from bcr_core.config import FrozenConfig
from bcr_core.inpainting.config import FillConfig, FillName
from bcr_core.methods.configs import MethodConfig, Weight


class ExponentialStepSize(FrozenConfig):
    """A power law in the regions' fraction of the tokens, decaying exponentially unless a target has text."""

    kind: Literal["exponential"] = "exponential"
    nominal_fraction: PositiveFloat = 0.15  # the fraction of the tokens at which the initial scale is 1
    size_exponent: float = 0.4
    min_scale: float = 0.65
    max_scale: float = 1.6
    final_scale: float = 0.4  # relative to the initial scale
    decay_steps: PositiveInt = 12


class LinearStepSize(FrozenConfig):
    """Linear in the regions' fraction of the pixels, decaying linearly until the first validation."""

    kind: Literal["linear"] = "linear"
    nominal_fraction: PositiveFloat = 0.15  # the fraction of the pixels from which the initial scale is 1
    max_scale: float = 2.0  # for a region of no area
    final_scale: float = 0.4  # relative to the initial scale


class ScheduleConfig(FrozenConfig):
    """A model step runs the named model's losses. Every other step runs the surrogate ensemble's."""

    betas: tuple[float, float] = (0.7, 0.9)  # Adam's
    step_size: ExponentialStepSize | LinearStepSize = ExponentialStepSize()
    first_validation_step: PositiveInt = 8
    first_validation_fraction: PositiveFloat = 1.0  # of the step limit, if that is earlier
    validation_interval: PositiveInt = 4
    model_start_fraction: float = 0.0  # of the steps before the first validation that precede any model step
    model_interval: PositiveInt = 1  # before the first validation
    repair_model_interval: PositiveInt = 1  # after it
    model_lead_steps: int = 2  # the distance from a model step to the next validation
    cache_refresh_interval: int = 4  # steps between passes of the whole tower; 0: only for validation
    jpeg_interval: int = 2  # every n-th step runs through differentiable JPEG; 0: none
    jpeg_quality: PositiveInt = 75
    initial_eps_fraction: PositiveFloat = 0.4  # of the user's ε: the budget until the first validation
    eps_growth: PositiveFloat = 1.3  # the factor on the budget at each failed validation, up to the user's ε
    averaging: float = 0.0  # the newest iterate's weight in the running average that is saved; 0: no average


class ReferenceConfig(FrozenConfig):
    segments_boxes: bool = True  # inpaint a named target's outline; False: its whole box
    min_outline_fraction: float = 0.1  # of the box's area; a smaller outline is replaced by the box
    dilation_fraction: float = 0.05  # of the box's mean side
    max_yes_increase: float = 0.4  # in P(yes) over the inpainted box; a larger one replaces the outline by the box
    fills: tuple[FillName, ...] = ("patches", "mirror", "smooth")  # the last gives the initial image's colours
    fill: FillConfig = FillConfig()


class VocabularyConfig(FrozenConfig):
    top_k: NonNegativeInt = 12  # tokens per position that are classified as objects or not
    absent_threshold: float = 0.15  # the original's P(yes) under which an object is an invention
    context_threshold: float = 0.5  # the references' P(yes) from which an object is context
    context_count: NonNegativeInt = 4  # objects outside the targets whose yes is trained


class AnchorConfig(FrozenConfig):
    fade_fraction: float = 0.5  # of ε: the initial shift of the regions towards the background's colours
    fade_sigma: PositiveFloat = 6.0  # of the Gaussian blur on that shift, in pixels
    outside_token_fraction: float = 3 / 32  # of a view: the tokens outside the regions that are recomputed too


class TeacherConfig(FrozenConfig):
    state_depths: tuple[float, ...] = (2 / 6, 3 / 6, 4 / 6, 5 / 6)  # of the language model's matched layers
    others_bonus: float = 2.5  # added to the logits of a name that objects outside the regions share
    max_others_bonus: float = 7.0
    opening_length: PositiveInt = 20  # the words, or tokens, within which a caption must name those objects


class LanguageConfig(FrozenConfig):
    question_halves: tuple[int, ...] = (0, 1, 1, 0)  # the half of the questions in each batch of the cycle
    noun_no_threshold: float = 0.25  # the P(yes) under which an attribute's noun counts as denied
    biased_yes_threshold: float = 0.15  # the references' P(yes) from which a question is biased towards yes
    biased_question_weight: float = 8.0  # the initial weight of such a question, whose yes is slow to move
    word_penalty_offset: float = 4.0  # the penalty grows once banned tokens are expected over exp(-offset) times
    invention_penalty_offset: float = 3.0  # the same, for tokens that name an unknown object
    no_margin: float = 1.5  # log-odds below a question's threshold
    yes_margin: float = 1.0  # log-odds above even, for the context's questions
    unlikely_log_prob: float = -1.5  # the references' log-probability under which a token comes from the region
    min_log_prob: float = -6.0  # such a token need not become less likely than this


class ValidationConfig(FrozenConfig):
    max_surprise: float = 5.0  # the teacher's -log p of a caption's token, from which it is probably invented
    max_banned_probability: float = 0.15  # at any position of a caption
    max_attribute_gain: float = 2.5  # nats by which a forced answer's token may be likelier than for the teacher
    strict_validation_count: int = 6  # validations that also require no invention, both caption limits and kept names
    forced_validation_count: int = 14  # validations that also check forced answers
    transforms: tuple[Literal["half", "jpeg"], ...] = ()  # shared copies that must pass too; they need an ensemble
    crop_validation_count: int = 0  # validations that also check a crop around each target
    surprise_cap: PositiveFloat = 20.0  # normalises the surprise when checkpoints are ranked


class MiningConfig(FrozenConfig):
    weight_factor: float = 2.5  # on a term's weight, each time that validation fails on the term
    max_weight: float = 64.0
    hard_caption_count: PositiveInt = 2  # failed captions that become training targets


class EnsembleConfig(FrozenConfig):
    crops: CropConfig = CropConfig()
    cpu: BatchConfig = BatchConfig()
    gpu: BatchConfig = BatchConfig(crops_per_step=10, encoders_per_step=0, bank_size=30, fills_per_crop=3)
    sharing: SharingConfig = SharingConfig()
    working_pixel_count: PositiveInt = 320_000  # the maximum area of the regions' hull in the working copy
    overshoot: float = 1.3  # held-out encoders move less, so the target lies this far along clean -> reference
    cosine_weight: float = 0.3
    ssim_nominal_fraction: PositiveFloat = 0.15  # of the pixels; the SSIM weight is lower for a smaller region
    ssim_nominal_eps: PositiveFloat = 0.2  # and for a smaller ε
    ssim_decay: float = 0.75  # the factor on the SSIM weight at each validation


class BcrPlusConfig(MethodConfig):
    """The top-level numbers are the weights of the loss terms. The defaults are those of `--reach model`."""

    surrogates: tuple[str, ...] = ()  # the ensemble's encoders; empty: the default for the hardware
    ssim: Weight = 0.015  # used only with an ensemble
    anchor: Weight = 0.5
    hidden_state: Weight = 12.0
    caption_kl: Weight = 0.5
    word_penalty: Weight = 0.05
    invention_penalty: Weight = 0.05
    answer_margin: Weight = 0.04
    context_margin: Weight = 0.04
    detail_penalty: Weight = 0.3

    schedule: ScheduleConfig = ScheduleConfig()
    references: ReferenceConfig = ReferenceConfig()
    vocabulary: VocabularyConfig = VocabularyConfig()
    anchoring: AnchorConfig = AnchorConfig()
    teacher: TeacherConfig = TeacherConfig()
    language: LanguageConfig = LanguageConfig()
    validation: ValidationConfig = ValidationConfig()
    mining: MiningConfig = MiningConfig()
    ensemble: EnsembleConfig | None = None


MODEL_REACH = BcrPlusConfig()
WIDE_REACH = BcrPlusConfig(
    schedule=ScheduleConfig(
        betas=(0.85, 0.95),
        step_size=LinearStepSize(),
        first_validation_step=102,
        first_validation_fraction=0.6,
        validation_interval=12,
        model_start_fraction=0.7,
        model_interval=6,
        repair_model_interval=3,
        cache_refresh_interval=0,
        jpeg_interval=0,
        initial_eps_fraction=1.0,  # validation cannot tell how much a held-out model needs
        averaging=0.1,
    ),
    validation=ValidationConfig(
        strict_validation_count=1, forced_validation_count=2, transforms=("half", "jpeg"), crop_validation_count=3
    ),
    ensemble=EnsembleConfig(),
)
