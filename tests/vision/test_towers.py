"""Models that see, against transformers."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file

import sash
from sash.checkpoint.open import open_checkpoint
from sash.kernels.devices import engine_kernels
from sash.model.vision import image as images
from sash.model.vision.spec import image_format
from sash.model.vision.tower import Tower
from seeing import GREEDY, MODELS, error_of, image_inputs, picture, says
from support import edited

TOLERANCE = 3e-5
SEVERAL = [
    says("Look. ", picture(1), " And\n", picture(2, (9, 40)), picture(3, (300, 2)), "which?"),
    says("The first.", role="assistant"),
    says(picture(4, (33, 33)), "And this one?"),
]


@pytest.mark.parametrize("name", MODELS)
def test_several_images_match_transformers(seeing, name):
    llm = sash.LLM(folder := seeing(name), chunk_size=100)
    assert error_of(llm, folder, SEVERAL) < TOLERANCE
    # After a rewind, which resumes inside the second image.
    rewound = [says("Look. ", picture(1), " And\n", picture(2, (9, 40)), "x" * 70)]
    assert error_of(llm, folder, rewound) < TOLERANCE
    is_causal = error_of(llm, folder, rewound, both_ways=False) < 100 * TOLERANCE
    assert is_causal == (name == "gemma4-causal")


@pytest.mark.parametrize("name", ["gemma3", "gemma4-causal", "gemma4", "gemma4-direct"])
def test_an_image_on_every_path(seeing, path, name):
    if path == "triton" and not torch.cuda.is_available() and name != "gemma4-causal":
        pytest.skip("too long for the interpreter")
    messages = [says("a", picture(1, (90, 2)), "b")]
    assert error_of(sash.LLM(folder := seeing(name)), folder, messages) < TOLERANCE


@pytest.mark.parametrize("name", ["gemma3", "gemma4-causal"])
def test_bfloat16_is_near(seeing, native_path, name):
    folder = seeing(name, torch.bfloat16)
    assert error_of(sash.LLM(folder), folder, SEVERAL[2:]) < 0.1


def test_a_block_keeps_the_anchors_of_a_streaming_window(seeing, monkeypatch):
    def logprobs(path):
        monkeypatch.setenv("SASH_KERNEL", path)
        llm = sash.LLM(seeing("gemma3"), streaming=sash.Window(30, first=4))
        return llm.chat(SEVERAL[:1], **GREEDY).logprobs

    assert logprobs("portable") == pytest.approx(logprobs("reference"), abs=TOLERANCE)


def test_sizes_are_those_of_gemma_4s_processor(seeing):
    from transformers.models.gemma4 import image_processing_pil_gemma4 as theirs

    format = images.ImageFormat(48, 280, True, 3, "", "", 0)
    lengths = [1, 2, 7, 47, 48, 100, 279, 281, 640, 768, 1080, 3024, 4032, 20_000]
    for width in lengths:
        for height in lengths:
            expected = theirs.get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
            assert format.size_for(width, height) == expected[::-1]


def test_the_processors_config_is_followed(seeing, tmp_path):
    stated = {"max_soft_tokens": 35, "resample": 0}
    folder = edited(
        seeing("gemma4"), tmp_path, file="processor_config.json", image_processor=stated
    )
    format = sash.LLM(folder).inputs.image_format
    assert (format.max_tokens, format.resample) == (35, Image.Resampling.NEAREST)
    edited(
        seeing("gemma4"),
        tmp_path,
        file="processor_config.json",
        image_processor=stated | {"resample": 9},
    )
    with pytest.raises(sash.SashError, match="in the vision tower's config, resample must be"):
        sash.LLM(folder).chat(SEVERAL)


def test_text_reads_nothing_of_the_tower_and_survives_a_damaged_one(seeing, tmp_path):
    shutil.copytree(seeing("gemma3"), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    next(x for key, x in weights.items() if "post_layernorm" in key).fill_(torch.nan)
    save_file(weights, tmp_path / "model.safetensors")
    llm, question = sash.LLM(tmp_path), [says("hello")]
    before = llm.chat(question, **GREEDY).logprobs
    with pytest.raises(sash.SashError, match="an image's vectors are not finite"):
        llm.chat(SEVERAL)
    assert llm.chat(question, **GREEDY).logprobs == before


def test_a_checkpoint_without_its_tower_cannot_see(seeing, tmp_path):
    shutil.copytree(seeing("gemma3"), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({k: x for k, x in weights.items() if "language" in k}, tmp_path / "model.safetensors")
    with pytest.raises(sash.SashError, match="this model cannot see"):
        sash.LLM(tmp_path).chat(SEVERAL)


@pytest.mark.hub
@torch.no_grad()
def test_siglip_matches_on_smolvlms_trained_weights(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    with open(hf_hub_download(name, "config.json")) as file:  # noqa: PTH123
        vision = json.load(file)["vision_config"] | {"model_type": "siglip_vision_model"}
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    tower = {
        key.removeprefix("model.vision_model."): x.float()
        for key, x in stored.items()
        if "vision_model" in key
    }
    # It is put under Gemma 3's projector, with random weights.
    config = transformers.Gemma3Config(
        text_config=MODELS["gemma3"][1], vision_config=vision | {"vision_use_head": False}
    )
    model = transformers.Gemma3Model(config).eval()
    model.vision_tower.load_state_dict(tower)
    model.multi_modal_projector.mm_input_projection_weight.normal_(0, 768**-0.5)
    model.save_pretrained(tmp_path)

    shown, finder = (
        Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50),
        open_checkpoint(tmp_path).find_tower,
    )
    shown = Image.merge(
        "RGB", [shown, shown.rotate(30), Image.linear_gradient("L").resize(shown.size)]
    )
    expected = model.get_image_features(**image_inputs(config, [shown])[0]).pooler_output[0]
    size = image_format(finder).size_for(*shown.size)
    image = images.Image(range(256), size, shown.resize(size, Image.BILINEAR).tobytes(), b"")
    encoding = Tower(finder(), 40, engine_kernels("cpu", None), "float32", False).encode(image)
    with pytest.raises(StopIteration) as done:  # noqa: PT012
        while True:
            next(encoding)
    torch.testing.assert_close(torch.from_numpy(done.value.value), expected, atol=2e-4, rtol=0)
