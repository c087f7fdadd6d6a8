"""Tiny tokenizers, processors and encoders, in place of those that diffusers' tests download."""

import string
import sys
from types import SimpleNamespace
from typing import Any

import tokenizers
import torch
import transformers as t
from torch.nn.functional import interpolate

SPECIALS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
# Qwen's encoders find the image among the text by these numbers.
QWEN_IDS = {
    "<|im_start|>": 151644,
    "<|im_end|>": 151645,
    "<|vision_start|>": 151652,
    "<|vision_end|>": 151653,
    "<|image_pad|>": 151655,
    "<|video_pad|>": 151656,
}
IMAGE = "<|image_pad|>"
CHAT = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}\n{% endfor %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
T5_SIZES = {"vocab_size": 1000, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}


class Tokenizer(t.PreTrainedTokenizerFast):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        tokens = super().__call__(*arguments, **options)
        if "chatglm" in self.name_or_path:
            tokens["position_ids"] = tokens["attention_mask"].cumsum(-1) - 1
        return tokens

    def __len__(self) -> int:
        """Tests size their encoders by this, and the numbers of our tokens have gaps."""
        return max(self.get_vocab().values()) + 1


def tokenizer(repository: str) -> Any:
    """One token for each character, since what the prompt says is nothing to random weights."""
    words = [*SPECIALS.values(), *string.printable]
    marks = QWEN_IDS if "qwen" in repository.lower() else {}
    vocabulary = {word: index for index, word in enumerate(words)} | marks
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.add_special_tokens(list(marks))
    core.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return Tokenizer(
        tokenizer_object=core, model_max_length=77, chat_template=CHAT, name_or_path=repository, **SPECIALS
    )


class Processor:
    """Text and images for Qwen's encoders. The real class needs torchvision for its videos."""

    image_token_id = QWEN_IDS[IMAGE]

    def __init__(self, repository: str):
        self.tokenizer = tokenizer(repository)
        self.image_processor = t.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=56 * 56)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenizer, name)

    def __call__(self, text: Any = None, images: Any = None, videos: Any = None, **options: Any) -> Any:
        texts = [text] if isinstance(text, str) else text
        pixels = {} if images is None else self.image_processor(images, return_tensors="pt")
        for grid in pixels.get("image_grid_thw", ()):
            first = next(index for index, each in enumerate(texts) if IMAGE in each)
            count = int(grid.prod()) // self.image_processor.merge_size**2
            texts = [*texts[:first], texts[first].replace(IMAGE, "\0" * count, 1), *texts[first + 1 :]]
        tokens = self.tokenizer([each.replace("\0", IMAGE) for each in texts], **options)
        kinds = (torch.as_tensor(tokens["input_ids"]) == QWEN_IDS[IMAGE]).long()
        return t.BatchFeature({**tokens, **pixels, "mm_token_type_ids": kinds})


def config(repository: str) -> Any:
    text: dict[str, Any]
    vision: dict[str, Any]
    name = repository.lower()
    if "t5" in name:
        return (t.UMT5Config if "umt5" in name else t.T5Config)(**T5_SIZES)
    if "bert" in name:
        return t.BertConfig(vocab_size=1000, **SIZES)
    if "llama" in name:
        return t.LlamaConfig(vocab_size=1000, **SIZES | {"hidden_size": 16})
    if "siglip" in name:
        return t.SiglipVisionConfig(image_size=30, patch_size=2, **SIZES)
    if "qwen2vl" in name:
        rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
        text = SIZES | {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
        return t.Qwen2VLConfig(text_config=text | {"rope_parameters": rope}, vision_config=vision)
    if "qwen3vl" in name:
        rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
        text = SIZES | {"hidden_size": 16, "head_dim": 8, "num_key_value_heads": 2, "rope_parameters": rope}
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "out_hidden_size": 16,
            "num_heads": 2,
        }
        patches = {"patch_size": 14, "deepstack_visual_indexes": [0]}
        return t.Qwen3VLConfig(text_config=text, vision_config=vision | patches)
    if "gemma3" in name:
        text = SIZES | {"vocab_size": 1000, "head_dim": 8, "num_key_value_heads": 2}
        return t.Gemma3Config(
            text_config=text, vision_config=SIZES | {"image_size": 32}, mm_tokens_per_image=4
        )
    if "chatglm" in name:
        from diffusers.pipelines.kolors.text_encoder import ChatGLMConfig

        sizes = {"hidden_size": 8, "ffn_hidden_size": 8, "kv_channels": 4, "num_attention_heads": 2}
        return ChatGLMConfig(
            num_layers=2, padded_vocab_size=1000, seq_length=256, use_cache=False, original_rope=True, **sizes
        )
    raise LookupError(f"no stand-in for {repository}")


def install() -> None:
    """Replace the loaders for the rest of this process."""

    def sized(kind: Any, repository: str, **options: Any) -> Any:
        return kind(**({"size": {"height": 32, "width": 32}} if "DPT" in repository else {}) | options)

    makers: dict[Any, Any] = {
        t.AutoConfig: lambda kind, repository, **options: config(repository),
        t.AutoProcessor: lambda kind, repository, **options: Processor(repository),
        t.AutoTokenizer: lambda kind, repository, **options: tokenizer(repository),
        t.FeatureExtractionMixin: sized,
        t.ImageProcessingMixin: sized,
        t.PreTrainedModel: lambda kind, repository, **options: kind(config(repository)),
        t.PreTrainedTokenizerBase: lambda kind, repository, **options: tokenizer(repository),
        t.ProcessorMixin: lambda kind, repository, **options: Processor(repository),
    }
    for kind, make in makers.items():
        kind.from_pretrained = classmethod(make)


def patch_imported() -> None:
    """Give Cosmos its one use of torchvision, and keep Qwen's editors from scaling up to a megapixel."""
    for name, module in list(sys.modules.items()):
        if name.startswith("diffusers.models.") and name.endswith("_cosmos"):
            functional = SimpleNamespace(resize=lambda mask, size, interpolation: interpolate(mask, size))
            modes = SimpleNamespace(NEAREST=None)
            vars(module).setdefault(
                "transforms", SimpleNamespace(functional=functional, InterpolationMode=modes)
            )
        elif name.startswith("diffusers.") and (fit := vars(module).get("calculate_dimensions")):
            vars(module)["calculate_dimensions"] = lambda area, ratio, fit=fit: fit(32 * 32, ratio)
