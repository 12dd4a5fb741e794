"""Attack inputs with given attributes, because a random model discovers none."""

from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.images.regions import Target, collect_regions
from bcr_core.inpainting.telea import inpaint_telea
from bcr_core.methods.attack_input import AttackInput
from bcr_core.models.encoders.standalone import StandaloneEncoder
from bcr_core.models.inference.tower import encode_image
from bcr_core.models.loader import ModelLoader
from bcr_core.models.loading import hardware
from tests.tiny_encoders import build_tiny_encoder


class TinyLoader(ModelLoader):
    def load_encoder(self, spec):
        return StandaloneEncoder(spec, build_tiny_encoder(spec).to(hardware.get_device()))

    def segment_box(self, image, box):
        return box


def make_attack_input(model, image, regions, name="dog", **attributes):
    return make_multi_target_input(model, image, [Target(name, tuple(regions))], **attributes)


def make_multi_target_input(model, image, targets, **attributes):
    versions = image, inpaint_telea(image, collect_regions(targets))
    original, inpainted = (ResponseCache(encode_image(model, version)) for version in versions)
    all_attributes = [TargetAttributes(target.name, tuple(target.boxes), **attributes) for target in targets]
    return AttackInput(model, image, targets, all_attributes, original, inpainted, loader=TinyLoader())
