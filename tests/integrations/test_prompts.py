"""Text prompts, through a saved pipeline with a tiny text encoder."""

import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

import diffsamp as ds
from diffsamp.cli import main
from diffsamp.cli.pipelines import open_pipeline
from diffsamp.diffusers import DiffsampScheduler, pipeline_model
from helpers import relative_error
from integrations.tiny import randn, save_text_pipeline

PROMPTS = ["a cat", "dog"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_pipeline(tmp_path_factory.mktemp("pipeline"))


def command(folder, out, *words):
    prompts = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    return main(["sample", str(folder), *prompts, "--steps", "9", "--out", str(out), *words])


def test_the_model_encodes_its_prompts_once(folder):
    pipe, encodings, options = open_pipeline(str(folder), "cpu"), [], {"negative_prompt": ["ugly", "dull"]}
    model, noise = pipeline_model(pipe, PROMPTS, **options), randn(2, 4, 8, 8)
    pipe.text_encoder.register_forward_hook(lambda *call: encodings.append(call))
    samples = ds.sample(model, noise=noise, steps=5).samples
    assert not encodings
    pipe.scheduler = DiffsampScheduler.from_config(pipe.scheduler.config, method="auto", keep_grid=False)
    latents = pipe(PROMPTS, num_inference_steps=5, latents=noise, output_type="latent", **options).images
    assert relative_error(samples, latents) < 1e-4


def test_each_option_of_the_command_takes_effect(folder, tmp_path):
    def samples(*words):
        assert command(folder, tmp_path / "out.npy", *words) == 0
        return np.load(tmp_path / "out.npy")

    plain = samples()
    assert plain.shape == (2, 3, 16, 16)
    assert np.array_equal(samples("--count", "3")[:2], plain)
    assert np.allclose(samples("--processors", "2", "--tolerance", "0"), plain, atol=1e-3)
    for words in (["--guidance", "2"], ["--negative-prompt", "ugly"], ["--seed", "1"], ["--method", "ddim"]):
        assert not np.allclose(samples(*words), plain, atol=1e-3)
    assert command(folder, tmp_path / "out.png", "--size", "32x16") == 0
    assert Image.open(tmp_path / "out.png").size == (64, 16)


def custom_library(folder):
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"unet": ["mine", "Network"]}))


def pickled_weights(folder):
    weights = folder / "unet" / "diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (custom_library, "custom code"),
        (lambda folder: (folder / "unet" / "diffusers.py").touch(), "custom code"),
        (pickled_weights, "safetensors"),
        (lambda folder: (folder / "model_index.json").write_text('{"_class_name": "DDPMPipeline"}'), "DDPM"),
    ],
)
def test_the_command_loads_no_code_and_no_pickle(folder, tmp_path, capsys, change, cause):
    change(shutil.copytree(folder, tmp_path / "copy"))
    assert command(tmp_path / "copy", tmp_path / "out.png") == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out.png").exists()


@pytest.mark.parametrize("words", [["--guidance", "3"], ["--prompt", "a", "--size", "big"]])
def test_bad_options_are_named(capsys, words):
    assert main(["sample", *words]) == 1
    assert words[-2] in capsys.readouterr().err


def test_a_pipeline_is_calibrated_from_a_file_of_prompts(folder, tmp_path, capsys):
    prompts, plan = tmp_path / "prompts.txt", tmp_path / "plan.json"
    prompts.write_text("a cat \n\ndog", "utf-8-sig", newline="\r\n")
    words = [
        "calibrate",
        str(folder),
        "--rounds",
        "3",
        "--match-steps",
        "6",
        "--budget",
        "600",
        "--trials",
        "1",
    ]
    assert main([*words, "--prompt-file", str(prompts), "--out", str(plan)]) == 0
    assert "the scheduler at 3 steps" in capsys.readouterr().out
    pipe = open_pipeline(str(folder), "cpu")
    expected = ds.calibrate(pipe, 3, prompts=PROMPTS, match_steps=6, budget=600, trials=1, progress=False)
    assert ds.Plan.load(plan).report == pytest.approx(expected.report)


@pytest.mark.parametrize(("content", "cause"), [(b" \n", "no prompts"), ("é".encode("utf-16"), "not UTF-8")])
def test_an_unusable_file_of_prompts_is_named(folder, tmp_path, capsys, content, cause):
    (tmp_path / "mine.txt").write_bytes(content)
    assert command(folder, tmp_path / "a.npy", "--prompt-file", str(tmp_path / "mine.txt")) == 1
    assert cause in capsys.readouterr().err


def test_diagnose_takes_prompts_and_its_command_runs(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("diffsamp.evaluation.reference.NETWORK_STEPS", 12)
    words = ["--prompt", "a cat; $(dog)", "--error", "99", "--count", "1", "--test-count", "8"]
    assert main(["diagnose", str(folder), *words]) == 0
    advice = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert "a cat; $(dog)" in advice
    assert main(advice[1:]) == 0


def test_the_command_calibrates_a_range(folder, tmp_path):
    words = (
        "--prompt cat --size 8x8 --size 16x16 --guidance 2 --guidance 4 --rounds 2 --budget 2400 --trials 1"
    )
    outputs = ["--out", str(tmp_path / "a.json"), "--picture", str(tmp_path / "a.png")]
    assert main(["calibrate", str(folder), *words.split(), *outputs]) == 0
    fitted = ds.Plan.load(tmp_path / "a.json").fitted_for
    assert (fitted.least.shape, fitted.shape, fitted.guidance_range) == ((4, 4, 4), (4, 8, 8), "2 to 4")
    assert (tmp_path / "a.png").exists()
