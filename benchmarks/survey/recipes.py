"""What diffusers' tests leave out: models for some pipelines, and inputs that suit the survey."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import diffusers as d
import torch
from PIL import Image

Parts = dict[str, Any]


@dataclass
class Recipe:
    """`donors` lend their components and inputs. `parts` gives those to add or replace, from the rest."""

    donors: str = ""
    inputs: dict[str, Any] = field(default_factory=dict)
    parts: Callable[[Parts], Parts] = lambda parts: {}
    attributes: dict[str, Any] = field(default_factory=dict)


def _pixel_unet(inputs: int = 3) -> Any:
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    return d.UNet2DModel(
        8, inputs, 3, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks
    )


def _resized(name: str, **changes: Any) -> Callable[[Parts], Parts]:
    return lambda parts: {name: type(parts[name]).from_config({**parts[name].config, **changes} | EXPLICIT)}


def _upscaler(parts: Parts) -> Parts:
    return _resized("unet", in_channels=7, num_class_embeds=100)(parts) | {
        "low_res_scheduler": d.DDPMScheduler()
    }


def _super_resolution(parts: Parts) -> Parts:
    decoder = d.VQModel(block_out_channels=(32,), latent_channels=3)
    decoder.decode = partial(decoder.decode, force_not_quantize=True)  # a codebook turns rounding into jumps
    return {"unet": _pixel_unet(6), "vqvae": decoder}


def _union(parts: Parts) -> Parts:
    config = {**parts["controlnet"].config, "num_trans_channel": parts["unet"].config.block_out_channels[0]}
    sizes = {"num_trans_head": 2, "num_proj_channel": config["num_trans_channel"]}
    return {"controlnet": d.ControlNetUnionModel.from_config(config | sizes | EXPLICIT)}


def _unguided(parts: Parts) -> Parts:
    parts["transformer"].register_to_config(guidance_embeds=False)
    return {}


def _guided(parts: Parts) -> Parts:
    return {"guider": d.ClassifierFreeGuidance(guidance_scale=2.0)}


def _deep_encoder(parts: Parts) -> Parts:
    """Krea's blocks read twelve fixed layers of 36."""
    encoder = parts["text_encoder"]
    config = encoder.config.to_dict()
    config["text_config"]["num_hidden_layers"] = 36
    deeper = type(encoder)(type(encoder.config).from_dict(config))
    return _resized("transformer", num_text_layers=12)(parts) | {"text_encoder": deeper}


def _second_expert(parts: Parts) -> Parts:
    return {"transformer_2": _resized("transformer")(parts)["transformer"]}


def _pyramid(kind: Any) -> Callable[[Parts], Parts]:
    return lambda parts: {"scheduler": kind(stages=2, stage_range=[0, 0.5, 1], gamma=0.3)}


EXPLICIT: Parts = {"_use_default_values": []}
PICTURE = Image.radial_gradient("L").resize((32, 32)).convert("RGB")
MASK = Image.linear_gradient("L").resize((32, 32)).point(lambda value: 255 * (value > 127))
SOUND = torch.linspace(0, 20, 16).sin().expand(1, 2, 16)
PYRAMID = {"pyramid_num_inference_steps_list": [2, 2], "height": 64, "width": 64}
UNION = {"control_image": [PICTURE], "control_mode": [0], "height": 32, "width": 32}
LONG_TEXT = {"max_sequence_length": 512}
SMALL = {"height": 32, "width": 32}

# Given to every pipeline that takes them. At this strength, every long run starts at the same level.
COMMON_INPUTS = {"strength": 0.8, "use_resolution_binning": False}
# By class name, less "Pipeline".
RECIPES = {
    "AnimateDiffSDXL": Recipe(inputs=SMALL | {"num_frames": 2}),
    "AudioLDM2": Recipe(inputs={"transcription": "hello"}),
    "BriaFiboEdit": Recipe(inputs=SMALL | {"image": PICTURE, "_auto_resize": False}),
    "ChromaInpaint": Recipe("ChromaImg2Img", {"mask_image": MASK}, _unguided),
    "CogView4Control": Recipe("CogView4", {"control_image": PICTURE}, _resized("transformer", in_channels=8)),
    "ConsistencyModel": Recipe(
        "DDIM", parts=lambda parts: {"unet": _pixel_unet(), "scheduler": d.CMStochasticIterativeScheduler()}
    ),
    "DDPM": Recipe("DDIM", parts=lambda parts: {"scheduler": d.DDPMScheduler()}),
    "FluxControlInpaint": Recipe(inputs={"mask_image": MASK}),
    "GlmImage": Recipe(inputs={"prior_token_ids": torch.arange(4)[None]}),
    "HeliosPyramid": Recipe("Helios", PYRAMID, _pyramid(d.HeliosScheduler)),
    "HiDreamImage": Recipe(attributes={"default_sample_size": 8}),
    "HunyuanVideo15": Recipe(attributes={"tokenizer_max_length": 16}),
    "HunyuanImage": Recipe(attributes={"tokenizer_max_length": 16}),
    **{
        f"Kandinsky5{task}": Recipe(inputs=LONG_TEXT, attributes={"resolutions": [(32, 32)]})
        for task in ("I2I", "I2V", "T2I", "T2V")
    },
    "LDMSuperResolution": Recipe("DDIM", {"image": PICTURE}, _super_resolution),
    # Its noise on the conditioning frames is drawn anew at each step, which leaves nothing to converge to.
    "LTXCondition": Recipe(inputs={"image_cond_noise_scale": 0.0, "strength": 0.75}),
    "LTXI2VLongMultiPrompt": Recipe("LTX", {"seed": 0}),
    "LucyEdit": Recipe("WanVideoToVideo", parts=_resized("transformer", in_channels=32)),
    "QwenImageControlNetInpaint": Recipe(
        "QwenImageControlNet", {"control_mask": MASK}, _resized("controlnet", extra_condition_channels=4)
    ),
    "QwenImageEditInpaint": Recipe("QwenImageEdit", {"mask_image": MASK}),
    "SanaSprint": Recipe(inputs={"intermediate_timesteps": None}),
    "SanaSprintImg2Img": Recipe(inputs={"intermediate_timesteps": None}),
    "StableAudio3AudioToAudio": Recipe("StableAudio3", {"audio": SOUND, "init_noise_level": 0.8}),
    "StableAudio3Inpaint": Recipe(
        "StableAudio3",
        {"audio": SOUND, "mask_start_seconds": 0.0, "mask_end_seconds": 0.5},
        _resized("transformer", local_add_cond_dim=9),
    ),
    "StableDiffusionControlNetInpaint": Recipe(inputs={"mask_image": MASK.resize((64, 64))}),
    "StableDiffusionUpscale": Recipe("StableDiffusion", {"image": PICTURE}, _upscaler),
    **{
        f"StableDiffusionXLControlNetUnion{task}": Recipe(f"StableDiffusionXLControlNet{task}", UNION, _union)
        for task in ("", "Img2Img", "Inpaint")
    },
    # Their tests load whole pipelines from the hub, so they take the parts of their classic counterparts.
    "Cosmos3OmniModular": Recipe("Cosmos3Omni", attributes={"_is_safety_checker_enabled": False}),
    "Flux2KleinBaseModular": Recipe("Flux2Klein"),
    "Flux2KleinModular": Recipe("Flux2Klein"),
    "Flux2Modular": Recipe("Flux2"),
    "FluxKontextModular": Recipe("FluxKontext"),
    "FluxModular": Recipe("Flux FluxImg2Img", SMALL),
    "HeliosModular": Recipe("Helios"),
    "HeliosPyramidDistilledModular": Recipe("Helios", PYRAMID, _pyramid(d.HeliosDMDScheduler)),
    "HeliosPyramidModular": Recipe("Helios", PYRAMID, _pyramid(d.HeliosScheduler)),
    "HunyuanVideo15Modular": Recipe("HunyuanVideo15", parts=_guided),
    "Krea2Modular": Recipe("Krea2", parts=_deep_encoder),
    "Krea2TurboModular": Recipe("Krea2", parts=_deep_encoder),
    "LTX2Modular": Recipe("LTX2"),
    "LTXModular": Recipe("LTX LTXImageToVideo"),
    "QwenImageEditModular": Recipe("QwenImageEdit"),
    "QwenImageEditPlusModular": Recipe("QwenImageEditPlus"),
    "QwenImageModular": Recipe("QwenImage QwenImageImg2Img QwenImageInpaint"),
    "StableDiffusion3Modular": Recipe("StableDiffusion3 StableDiffusion3Img2Img"),
    "StableDiffusionXLModular": Recipe("StableDiffusionXL StableDiffusionXLImg2Img StableDiffusionXLInpaint"),
    "Wan22Image2VideoModular": Recipe("WanImageToVideo"),
    "Wan22Modular": Recipe("Wan"),
    "Wan22VaceModular": Recipe("WanVACE", parts=_second_expert),
    "WanImage2VideoModular": Recipe("WanImageToVideo"),
    "WanModular": Recipe("Wan"),
    "ZImageModular": Recipe("ZImage ZImageImg2Img"),
}


def recipe(name: str) -> Recipe:
    return RECIPES.get(name.replace("Pipeline", ""), Recipe())


def donors(name: str) -> list[str]:
    return [f"{donor}Pipeline" for donor in recipe(name).donors.split()] or [name]
