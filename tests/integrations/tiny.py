"""Real diffusers pipelines with tiny random weights, and exact denoisers to put in them."""

import copy
import string
from functools import cache

import diffusers as d
import torch

from diffsamp.diffusers import DiffsampScheduler
from helpers import tiny_unet

SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
SD = {**SD_BETAS, "steps_offset": 1, "timestep_spacing": "leading"}
WAN = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
WIDTH = 8  # of text embeddings
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
CROSS = {
    **BLOCKS,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "cross_attention_dim": WIDTH,
    "attention_head_dim": 2,
}
XL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 2,
    "projection_class_embeddings_input_dim": 12 + WIDTH,
}
HEADS = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
PATCHED = {**HEADS, "sample_size": 8, "patch_size": 2, "in_channels": 4, "out_channels": 8}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def vae(**config):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return d.AutoencoderKL(**BLOCKS, **blocks, latent_channels=4, **config)


def unet(**config):
    ups = ("CrossAttnUpBlock2D", "UpBlock2D")
    return d.UNet2DConditionModel(sample_size=8, up_block_types=ups, **CROSS, **config)


def controlnet(**config):
    net = d.ControlNetModel(conditioning_embedding_out_channels=(4, 4), **CROSS, **config)
    for weight in net.parameters():  # its output layers start at zero, which would hide any fault
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.3)
    return net


def _parts(name):
    if name in ("DDPM", "DDIM"):
        return {"unet": tiny_unet(out_channels=6 if name == "DDPM" else 3), "scheduler": d.DDPMScheduler()}
    if name == "DiT":
        network = d.DiTTransformer2DModel(**PATCHED, num_embeds_ada_norm=1000)
        return {"transformer": network, "vae": vae(), "scheduler": d.DDIMScheduler(clip_sample=False)}
    if name.startswith("PixArt"):
        network = d.PixArtTransformer2DModel(**PATCHED, cross_attention_dim=16, caption_channels=WIDTH)
        return {"transformer": network, "vae": vae(), "scheduler": d.DPMSolverMultistepScheduler()}
    if name.startswith("Wan"):
        network = d.WanTransformer3DModel(
            **HEADS, in_channels=4, out_channels=4, text_dim=WIDTH, freq_dim=8, ffn_dim=8, rope_max_seq_len=8
        )
        scales = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
        video = d.AutoencoderKLWan(base_dim=2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **scales)
        return {"transformer": network, "vae": video, "scheduler": d.UniPCMultistepScheduler(**WAN)}
    texts = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    if name.startswith("Flux"):
        network = d.FluxTransformer2DModel(
            **HEADS,
            **texts,
            in_channels=16,
            num_single_layers=1,
            axes_dims_rope=(2, 2, 4),
            guidance_embeds=True,
        )
        scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
        return {"transformer": network, "vae": vae(shift_factor=0.1), "scheduler": scheduler}
    if name.startswith("StableDiffusion3"):
        network = d.SD3Transformer2DModel(**PATCHED | {"out_channels": 4}, **texts, caption_projection_dim=16)
        scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
        return {"transformer": network, "vae": vae(shift_factor=0.1), "scheduler": scheduler}
    extra = XL if "XL" in name else {}
    return {
        "unet": unet(in_channels=9 if name.endswith("9") else 4, **extra),
        "vae": vae(),
        "scheduler": d.EulerDiscreteScheduler(**SD),
        **({"controlnet": controlnet(**extra)} if "ControlNet" in name else {}),
        **({} if extra else {"requires_safety_checker": False}),
    }


@cache
def _built(name):
    kind = getattr(d, f"{name.removesuffix('9')}Pipeline")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        parts = _parts(name)
    pipe = kind(**dict.fromkeys(kind._get_signature_keys(kind)[0]) | parts)
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock_pipeline(name):
    """`name` is the class's, less "Pipeline". A final 9 asks for a network trained for inpainting."""
    pipe = copy.copy(_built(name))
    pipe.scheduler = copy.deepcopy(pipe.scheduler)
    return pipe


def pipeline(name, **options):
    options = options if "plan" in options else {"method": "auto"} | options
    pipe = stock_pipeline(name)
    pipe.scheduler = DiffsampScheduler.from_config(pipe.scheduler.config, **options)
    return pipe


def inputs(name, count=2):
    """The arguments that condition a call, with another prompt for each sample."""
    if name in ("DDPM", "DDIM"):
        return {"batch_size": count, "output_type": "pt"}
    if name == "DiT":
        return {"class_labels": list(range(count)), "output_type": "pt"}
    options = {"prompt_embeds": randn(count, 3, WIDTH), "output_type": "latent"}
    options["negative_prompt_embeds"] = randn(count, 3, WIDTH, seed=1)
    if any(family in name for family in ("XL", "3", "Flux")):
        options["pooled_prompt_embeds"] = randn(count, WIDTH, seed=2)
        options["negative_pooled_prompt_embeds"] = randn(count, WIDTH, seed=3)
    if name.startswith("PixArt"):
        masks = dict.fromkeys(
            ("prompt_attention_mask", "negative_prompt_attention_mask"), torch.ones(count, 3)
        )
        options |= {**masks, "negative_prompt": None, "use_resolution_binning": False}
    if any(task in name for task in ("Img2Img", "Inpaint", "ControlNet")):
        options["image"] = randn(count, 3, 16, 16, seed=4).sigmoid()
    if any(task in name for task in ("Img2Img", "Inpaint", "VideoToVideo")):
        options["strength"] = 0.7
    if "Inpaint" in name:
        options["mask_image"] = (torch.arange(16) < 8).float().expand(count, 1, 16, 16)
    if name.startswith("Wan"):
        options |= {"num_frames": 5} if name == "Wan" else {"video": randn(count, 5, 3, 16, 16).sigmoid()}
    if name.startswith(("Wan", "Flux")) or "Inpaint" in name:
        options |= {"height": 16, "width": 16}
    return options


def call(run, name, steps=6, count=2, seed=0, **options):
    """The samples of a pipeline, or of `parallel(pipeline)`."""
    seeded = {"generator": torch.Generator().manual_seed(seed), "num_inference_steps": steps}
    return run(**inputs(name, count) | seeded | options)[0]


def network_of(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def replace_network(pipe, predict):
    """Let `predict(x, t)` answer in place of the network. Returns a list of each call's (x, t)."""
    calls, network = [], copy.deepcopy(network_of(pipe))
    channels = network.config.get("out_channels") or network.config.in_channels

    def forward(hidden_states, timestep, return_dict=True, **others):
        x = hidden_states if hidden_states.ndim == 3 else hidden_states[:, :channels]
        time = timestep.to(x.dtype) * 1000 if "img_ids" in others else timestep  # as Flux's own does
        calls.append((x.clone(), time.flatten()[0].item()))
        output = predict(x.double(), time.double().reshape(-1, *[1] * (x.ndim - 1))).to(x.dtype)
        if x.ndim > 3 and channels == 2 * x.shape[1]:
            output = torch.cat([output, output], 1)
        return d.models.modeling_outputs.Transformer2DModelOutput(sample=output)

    network.forward = lambda *args, **kwargs: forward(*args[:2], **kwargs)
    setattr(pipe, "unet" if hasattr(pipe, "unet") else "transformer", network)
    return calls


class Exact:
    """Data N(mean, std²) in every element, under a stock scheduler's own training schedule."""

    def __init__(self, stock, mean=0.3, std=0.5, prediction=None):
        self.mean, self.std = mean, std
        self.prediction = prediction or stock.config.get("prediction_type", "flow_prediction")
        if self.prediction != "flow_prediction":
            signal = stock.alphas_cumprod.double()
            self.log_sigmas = ((1 - signal) / signal).log() / 2

    def scales(self, t):
        """The factors on the data and on the noise."""
        t = torch.as_tensor(t, dtype=torch.float64)
        if self.prediction == "flow_prediction":
            return 1 - t / 1000, t / 1000
        below = t.long().clamp(max=998)
        sigma = torch.lerp(self.log_sigmas[below], self.log_sigmas[below + 1], t - below).exp()
        return (1 + sigma**2).rsqrt(), sigma * (1 + sigma**2).rsqrt()

    def __call__(self, x, t):
        a, b = self.scales(t)
        pull = (x - a * self.mean) / ((a * self.std) ** 2 + b**2)
        data, noise = self.mean + a * self.std**2 * pull, b * pull
        outputs = {"sample": data, "epsilon": noise, "v_prediction": a * noise - b * data}
        return outputs.get(self.prediction, noise - data)

    def solution(self, x, t):
        """Where the probability-flow ODE takes x."""
        a, b = self.scales(t)
        return self.mean + self.std * (x.double() - a * self.mean) / ((a * self.std) ** 2 + b**2).sqrt()


def save_text_pipeline(folder):
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    pipe = stock_pipeline("StableDiffusion")
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {word: index for index, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        encoder = CLIPTextModel(
            CLIPTextConfig(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=1, **sizes)
        )
    pipe.register_modules(text_encoder=encoder, tokenizer=CLIPTokenizer(vocabulary, [], model_max_length=8))
    pipe.save_pretrained(folder)
    return folder
