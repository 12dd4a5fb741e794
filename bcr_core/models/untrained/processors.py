"""Each family's real processor class with its published image settings, and a small tokenizer trained at run time."""

from typing import Any

import tokenizers
import transformers
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, PILImageResampling

from bcr_core.text import prompts

# Any other family's is <image>.
IMAGE_TOKENS = {"qwen2_5_vl": "<|image_pad|>", "qwen3_vl": "<|image_pad|>", "glm4v": "<|image|>"}
TEMPLATES = {  # one user turn, with IMAGE and PROMPT
    "idefics3": "<|im_start|>User:IMAGEPROMPT<end_of_utterance>\nAssistant:",
    "smolvlm": "<|im_start|>User:IMAGEPROMPT<end_of_utterance>\nAssistant:",
    "llava": "USER: IMAGE\nPROMPT ASSISTANT:",
    "llava_next": "[INST] IMAGE\nPROMPT [/INST]",
    "qwen2_5_vl": "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
    "<|vision_start|>IMAGE<|vision_end|>PROMPT<|im_end|>\n<|im_start|>assistant\n",
    "glm4v": "[gMASK]<sop><|user|>\n<|begin_of_image|>IMAGE<|end_of_image|>PROMPT<|assistant|>\n",
    "qwen3_vl": "<|im_start|>user\n<|vision_start|>IMAGE<|vision_end|>PROMPT<|im_end|>\n<|im_start|>assistant\n",
    "gemma3": "<s><start_of_turn>user\n<start_of_image>PROMPT<end_of_turn>\n<start_of_turn>model\n",
}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image>"}
CONTROL_TOKENS = """<pad> <s> </s> <image> <|image_pad|> <|image|> <|im_start|> <|im_end|> <end_of_utterance>
<global-img> <fake_token_around_image> <|vision_start|> <|vision_end|> <|begin_of_image|> <|end_of_image|>
<|begin_of_video|> <|end_of_video|> <|video|> <|video_pad|> <|user|> <|assistant|> <sop> [gMASK]""".split()
TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
LLAVA_GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
CLIP_PREPROCESSING = {
    "image_mean": OPENAI_CLIP_MEAN,
    "image_std": OPENAI_CLIP_STD,
    "resample": PILImageResampling.BICUBIC,
}


def build_tokenizer(**extra_special_tokens: str) -> Any:
    """Return a byte-level BPE tokenizer trained on the package's prompts, so that token counts are realistic."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = byte_level(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=CONTROL_TOKENS + TILE_TOKENS, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    texts = [
        prompts.CAPTION_PROMPT,
        *prompts.QUESTIONS,
        *prompts.TRAINING_QUESTIONS,
        *prompts.TRAINING_PROMPTS,
        *prompts.VALIDATION_PROMPTS,
        *(TEMPLATES[family] for family in TEMPLATES if family not in ("qwen3_vl", "gemma3")),  # no new words
    ]
    bpe.train_from_iterator([*texts, "Yes", "No", " Yes No a dog"], trainer)
    bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, **special_tokens, **extra_special_tokens)


def build_processor(family: str) -> Any:
    """Return the transformers processor of `family`."""
    if family in ("blip-2", "instructblip"):
        return _build_blip_processor(family)
    if family in ("idefics3", "smolvlm"):
        return _build_smolvlm_processor(family)
    if family in ("llava", "llava_next"):
        return _build_llava_processor(family)
    if family == "gemma3":
        image_processor = transformers.Gemma3ImageProcessor(size={"height": 896, "width": 896})
        return transformers.Gemma3Processor(
            image_processor, build_tokenizer(**GEMMA_TOKENS), _build_chat_template(family)
        )
    return _build_qwen_processor(family)


def _build_chat_template(family: str) -> str:
    template = TEMPLATES[family].replace("IMAGE", IMAGE_TOKENS.get(family, "<image>"))
    return template.replace("PROMPT", "{{ messages[0].content[1].text }}").replace("\n", "{{ '\\n' }}")


def _build_blip_processor(family: str) -> Any:
    image_processor = transformers.BlipImageProcessor(size={"height": 224, "width": 224}, **CLIP_PREPROCESSING)
    if family == "blip-2":
        return transformers.Blip2Processor(image_processor, build_tokenizer(), num_query_tokens=32)
    return transformers.InstructBlipProcessor(
        image_processor, build_tokenizer(), build_tokenizer(), num_query_tokens=32
    )


def _build_smolvlm_processor(family: str) -> Any:
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    options = {"image_seq_len": 64, "chat_template": _build_chat_template(family)}
    if family == "idefics3":
        return transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessor(**sizes), build_tokenizer(), **options
        )
    image_processor = transformers.SmolVLMImageProcessor(**sizes)
    return transformers.SmolVLMProcessor(
        image_processor, build_tokenizer(), transformers.SmolVLMVideoProcessor(), **options
    )


def _build_llava_processor(family: str) -> Any:
    sizes = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}, **CLIP_PREPROCESSING}
    options = {
        "patch_size": 14,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
        "chat_template": _build_chat_template(family),
    }
    if family == "llava":
        return transformers.LlavaProcessor(transformers.CLIPImageProcessor(**sizes), build_tokenizer(), **options)
    image_processor = transformers.LlavaNextImageProcessor(image_grid_pinpoints=LLAVA_GRIDS, **sizes)
    return transformers.LlavaNextProcessor(image_processor, build_tokenizer(), **options)


def _build_qwen_processor(family: str) -> Any:
    options = {"chat_template": _build_chat_template(family)}
    if family == "qwen2_5_vl":
        sizes = {"shortest_edge": 3136, "longest_edge": 12845056}
        image_processor = transformers.Qwen2VLImageProcessor(size=sizes, **CLIP_PREPROCESSING)
        return transformers.Qwen2_5_VLProcessor(
            image_processor, build_tokenizer(), transformers.Qwen2VLVideoProcessor(), **options
        )
    if family == "qwen3_vl":
        sizes = {"shortest_edge": 65536, "longest_edge": 16777216}
        image_processor = transformers.Qwen2VLImageProcessor(
            size=sizes, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )
        return transformers.Qwen3VLProcessor(
            image_processor, build_tokenizer(), transformers.Qwen3VLVideoProcessor(), **options
        )
    image_processor = transformers.Glm4vImageProcessor(
        size={"shortest_edge": 12544, "longest_edge": 9633792}, **CLIP_PREPROCESSING
    )
    return transformers.Glm4vProcessor(
        image_processor, build_tokenizer(), transformers.Glm4vVideoProcessor(), **options
    )
