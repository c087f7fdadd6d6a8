"""Recent pipelines with tiny random weights, each ready for the survey's checks."""

import copy

import diffusers as d
import torch

from benchmarks.survey.released import released_scheduler
from benchmarks.survey.trial import Trial
from integrations.tiny import HEADS, SD, WIDTH, XL, inputs, randn, stock_pipeline, unet, vae

PICTURE = randn(1, 3, 16, 16, seed=4).sigmoid()
TEXT, NEGATIVE = randn(1, 3, WIDTH), randn(1, 3, WIDTH, seed=1)
PROMPTS = {"prompt_embeds": TEXT, "negative_prompt_embeds": NEGATIVE}
EVERY_TOKEN = torch.ones(1, 3, dtype=torch.long)
MASKS = {"prompt_attention_mask": EVERY_TOKEN, "negative_prompt_attention_mask": EVERY_TOKEN}


def seeded(steps):
    return {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(0)}


def with_options(found, options):
    vars(found)["options"] = options
    return found


def classic(kind, parts, **options):
    absent = dict.fromkeys(kind._get_signature_keys(kind)[0])
    pipe = kind(**absent | {"scheduler": released_scheduler(kind.__name__)} | parts)
    pipe.set_progress_bar_config(disable=True)
    options = {"height": 16, "width": 16, "output_type": "latent"} | options
    return with_options(Trial(pipe, lambda pipe, steps: pipe(**options, **seeded(steps))[0]), options)


def qwen_image():
    network = d.QwenImageTransformer2DModel(
        **HEADS, in_channels=16, out_channels=4, joint_attention_dim=WIDTH, axes_dims_rope=(2, 2, 4)
    )
    masks = {"prompt_embeds_mask": EVERY_TOKEN, "negative_prompt_embeds_mask": EVERY_TOKEN}
    return classic(d.QwenImagePipeline, {"transformer": network}, **PROMPTS, **masks, height=32, width=32)


def flux2():
    network = d.Flux2Transformer2DModel(
        **HEADS, in_channels=16, num_single_layers=1, joint_attention_dim=WIDTH, axes_dims_rope=(2, 2, 2, 2)
    )
    return classic(d.Flux2Pipeline, {"transformer": network}, prompt_embeds=TEXT, height=32, width=32)


def z_image(kind=d.ZImagePipeline, **options):
    layers = {"n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    axes = {"axes_dims": [2, 2, 4], "axes_lens": [64, 8, 8]}
    network = d.ZImageTransformer2DModel(**layers, **axes, in_channels=4, dim=16, cap_feat_dim=WIDTH)
    for token in (network.x_pad_token, network.cap_pad_token):  # these may start as uninitialised memory
        torch.nn.init.normal_(token)
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    parts = {"transformer": network, "vae": vae(shift_factor=0.1), "scheduler": scheduler}
    return classic(kind, parts, **{key: list(text) for key, text in PROMPTS.items()}, **options)


def z_image_inpainting():
    mask = inputs("Inpaint", count=1)["mask_image"]
    return z_image(d.ZImageInpaintPipeline, image=PICTURE, mask_image=mask, strength=0.8)


def wan_parts():
    wan = copy.deepcopy(stock_pipeline("Wan"))
    return {"transformer": wan.transformer, "vae": wan.vae}


def wan_two_experts():
    parts = wan_parts()
    parts["transformer_2"] = d.WanTransformer3DModel.from_config(parts["transformer"].config)
    return classic(d.WanPipeline, parts | {"boundary_ratio": 0.875}, **PROMPTS, num_frames=5)


def wan_per_token_timesteps():
    parts = wan_parts() | {"expand_timesteps": True}
    return classic(d.WanImageToVideoPipeline, parts, **PROMPTS, image=PICTURE, num_frames=5)


def ltx(kind=d.LTXPipeline, parts=None, **options):
    network = d.LTXVideoTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, cross_attention_dim=16, caption_channels=WIDTH
    )
    parts = {"transformer": network} | (parts or {})
    return classic(kind, parts, **PROMPTS, **MASKS, height=64, width=64, num_frames=9, **options)


def ltx_condition():
    widths = dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (4,) * 4)
    depths = dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1,) * 5)
    video = d.AutoencoderKLLTXVideo(latent_channels=4, **widths, **depths)
    parts = {"vae": video, "scheduler": d.FlowMatchEulerDiscreteScheduler()}
    # A frame held at less than full strength waits at its own level, and then joins the others.
    return ltx(d.LTXConditionPipeline, parts, image=PICTURE, strength=0.75, image_cond_noise_scale=0.0)


def hunyuan_video():
    layers = {"num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (2, 2, 4)}
    network = d.HunyuanVideoTransformer3DModel(
        **HEADS, **layers, in_channels=4, out_channels=4, text_embed_dim=WIDTH, pooled_projection_dim=WIDTH
    )
    parts = {"transformer": network, "scheduler": d.FlowMatchEulerDiscreteScheduler(shift=7.0)}
    text = {"prompt_embeds": TEXT, "pooled_prompt_embeds": TEXT[:, 0], "prompt_attention_mask": EVERY_TOKEN}
    return classic(d.HunyuanVideoPipeline, parts, **text, height=32, width=32, num_frames=5)


def cogview4():
    widths = {"text_embed_dim": WIDTH, "time_embed_dim": 16, "condition_dim": 8}
    network = d.CogView4Transformer2DModel(**HEADS, **widths, in_channels=4, out_channels=4)
    return classic(d.CogView4Pipeline, {"transformer": network}, **PROMPTS, height=32, width=32)


def modular_pipeline(network, **spacing):
    pipe = d.StableDiffusionXLAutoBlocks().sub_blocks["denoise"].init_pipeline()
    pipe.update_components(unet=network, vae=vae(), scheduler=d.EulerDiscreteScheduler(**SD | spacing))
    pipe.set_progress_bar_config(disable=True)
    return pipe


def modular_options():
    text = {key: value for key, value in inputs("XL", count=1).items() if key != "output_type"}
    return text | {"height": 16, "width": 16}


def denoised(pipe, steps, **options):
    return pipe(**modular_options(), **seeded(steps), **options, output="latents")


def modular_sdxl():
    return with_options(Trial(modular_pipeline(unet(in_channels=4, **XL)), denoised), modular_options())


def modular_hand_over(swapped):
    """A second run continues the first. Only the runs named in `swapped` change their scheduler."""
    network = unet(in_channels=4, **XL)
    # Trailing grids all start at one level. That makes stock accurate, and a missed hand-over plain.
    pipe, stock = (modular_pipeline(network, timestep_spacing="trailing") for _ in range(2))

    def call(pipe, steps):
        base, refiner = (pipe if run in swapped else stock for run in ("base", "refiner"))
        latents = denoised(base, steps, denoising_end=0.55)
        return denoised(refiner, steps, denoising_start=0.55, image_latents=latents)

    return Trial(pipe, call)


BUILDERS = {
    "QwenImage": qwen_image,
    "Flux2": flux2,
    "ZImage": z_image,
    "ZImageInpaint": z_image_inpainting,
    "Wan-two-experts": wan_two_experts,
    "Wan-per-token": wan_per_token_timesteps,
    "LTX": ltx,
    "LTXCondition": ltx_condition,
    "HunyuanVideo": hunyuan_video,
    "CogView4": cogview4,
    "ModularSDXL": modular_sdxl,
    "ModularSDXL-both": lambda: modular_hand_over({"base", "refiner"}),
    "ModularSDXL-base": lambda: modular_hand_over({"base"}),
    "ModularSDXL-refiner": lambda: modular_hand_over({"refiner"}),
}


def trial(name):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return BUILDERS[name]()
