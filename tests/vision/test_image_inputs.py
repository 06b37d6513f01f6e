"""Images as people save them, and through each interface."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngInfo

import sash
from sash.text.prompt.images import NOTE
from seeing import data_url, encoded, picture, says, shows
from serving import serving


@pytest.fixture(scope="module")
def llm(seeing):
    return sash.LLM(seeing("gemma4"))


def seen(llm, image):
    (placed,) = llm.inputs.chat([shows(image)], {}).images
    return np.frombuffer(placed.pixels, np.uint8).reshape(*placed.size[::-1], 3).astype(int)


def test_every_way_to_give_an_image_gives_the_same(llm, tmp_path):
    data, path = encoded(picture()), tmp_path / "a é.png"
    path.write_bytes(data)
    lines = base64.encodebytes(data).decode()
    forms = [
        *(data, bytearray(data), path, str(path), Image.open(path), data_url(data)),
        f"DATA:image/jpeg;charset=utf-8;BASE64,{lines}",
        "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
        data_url(data).replace("+", "%2B"),
        encoded(picture(), "WEBP", lossless=True),
        encoded(picture().convert("RGBA")),
    ]
    for form in forms:
        assert (seen(llm, form) == seen(llm, picture())).all()
    url = data_url(data)
    for part in ({"image_url": {"url": url, "detail": "low"}}, {"image_url": url}):
        message = {"role": "user", "content": [{"type": "image_url", **part}]}
        assert llm.inputs.chat([message], {}).images == llm.inputs.chat([says(data)], {}).images


def smooth():
    ramp = Image.linear_gradient("L").resize((60, 40))
    return Image.merge("RGB", [ramp, ramp.rotate(180), Image.new("L", ramp.size, 40)])


def saved_forms():
    """What is saved, and what a person sees."""
    image, exif = smooth(), Image.Exif()
    exif[0x0112] = 6
    for format in ("JPEG", "PNG", "WEBP"):
        yield encoded(image.rotate(90, expand=True), format, exif=exif, quality=98), image
    yield encoded(image, "JPEG", exif=b"Exif\0\0damaged", progressive=True, quality=98), image
    for exif[0x0112] in range(1, 9):
        turned = encoded(image, "JPEG", exif=exif, quality=98)
        yield turned, ImageOps.exif_transpose(Image.open(io.BytesIO(turned)))
    (text := PngInfo()).add_itxt("XML:com.adobe.xmp", " " * (2 << 20), zip=True)
    yield encoded(image, pnginfo=text), image
    yield encoded(image, "MPO", save_all=True, append_images=[picture()], quality=98), image
    yield encoded(image.convert("CMYK"), "JPEG", quality=98), image
    yield encoded(image, "GIF", save_all=True, append_images=[picture(size=(60, 40))]), image
    yield encoded(grey := image.convert("L")), grey.convert("RGB")
    yield encoded(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), grey.convert("RGB")
    yield encoded(bits := grey.point(lambda x: 255 * (x > 120), "1")), bits.convert("RGB")
    ink = Image.merge("LA", [Image.new("L", grey.size), grey])
    for mode in ("LA", "RGBA"):
        yield encoded(ink.convert(mode)), grey.point(lambda x: 255 - x).convert("RGB")
    clear, white = Image.new("P", image.size), Image.new("RGB", image.size, "white")
    for format in ("GIF", "PNG"):
        yield encoded(clear, format, transparency=0), white
    # A profile in which red and blue have changed places.
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    yield encoded(image, icc_profile=swapped), Image.merge("RGB", image.split()[::-1])
    yield encoded(image, icc_profile=b"damaged"), image


def test_a_saved_image_looks_as_it_does_to_a_person(llm):
    for index, (data, shown) in enumerate(saved_forms()):
        assert np.abs(seen(llm, data) - seen(llm, shown)).mean() < 2, index


def claiming(width, height):
    """A PNG with only that size in its header."""
    data = encoded(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD = [
    ([b""], "damaged, or is not PNG, JPEG, WebP or GIF"),
    ([encoded(picture(), "TIFF")], "is not PNG"),
    ([encoded(picture())[:-400]], "in message 0, the image is damaged"),
    ([encoded(picture(), "JPEG")[:-400]], "the image is damaged"),
    (["data:;base64,A"], "the image is damaged"),
    ([claiming(9000, 8000)], "9,000 x 8,000 pixels; the limit is 67,108,864"),
    ([claiming(12_000, 12_000)], "67,108,864"),
    ([claiming(90_000, 80_000)], "more than 67,108,864 pixels"),
    ([claiming(8000, 8000)] * 17, "more than 1,073,741,824 pixels in all"),
    ([encoded(picture())] * 101, "more than 100 images"),
]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        *BAD,
        ([bytes(33 << 20)], "more than 33,554,432 bytes"),
        (["missing.png"], "cannot read the image missing.png: No such file"),
        (["https://example.com/a.png"], "Sash fetches no URL; download it"),
        ([None], "an image must be a path, bytes"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_a_bad_image_is_refused(llm, images, message):
    with pytest.raises(sash.SashError, match=message):
        llm.chat([shows(*images)])


def test_damaged_files_raise_nothing_else(llm):
    rng, refused = np.random.default_rng(0), 0
    for data, _ in saved_forms():
        for _ in range(20):
            damaged = np.frombuffer(data, np.uint8).copy()
            damaged[rng.integers(min(len(data), 300), size=3)] = rng.integers(256, size=3)
            try:
                seen(llm, damaged.tobytes())
            except sash.SashError:
                refused += 1
    assert refused > 50


@pytest.mark.parametrize("kind", ["input_audio", "video_url", "audio", "video"])
def test_audio_and_video_are_refused_by_name(llm, kind):
    with pytest.raises(sash.SashError, match=f"has a part of type {kind}"):
        llm.chat([{"role": "user", "content": [{"type": kind}]}])


def test_a_frame_that_a_user_spells_is_text(llm):
    request = llm.inputs.chat([says("<|image><image|>", picture(), "<|image>")], {})
    frame = [llm.tokenizer.backend.token_to_id(text) for text in ("<|image>", "<image|>")]
    (block,) = request.blocks
    assert [at for at, token in enumerate(request.prompt) if token in frame] == [
        block.start - 1,
        block.stop,
    ]


def bodies(url, where):
    """One conversation for each route, with an image in the question or in a tool's result."""
    data = url.partition(",")[2]
    source = {"type": "base64", "media_type": "image/png", "data": data}
    source = source if url.startswith("data:") else {"type": "url", "url": url}
    text = {"type": "text", "text": "See"}
    chat = [text, {"type": "image_url", "image_url": {"url": url}}]
    responses = [text | {"type": "input_text"}, {"type": "input_image", "image_url": url}]
    messages = [text, {"type": "image", "source": source}]
    if where == "question":
        chat, responses, messages = (
            [{"role": "user", "content": x}] for x in (chat, responses, messages)
        )
    else:
        start, call = {"role": "user", "content": "Go"}, {"name": "look", "arguments": "{}"}
        chat = [
            start,
            {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
            {"role": "tool", "tool_call_id": "a", "content": chat},
        ]
        responses = [
            start,
            {"type": "function_call", "call_id": "a", **call},
            {"type": "function_call_output", "call_id": "a", "output": responses},
        ]
        messages = [
            start,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": messages}],
            },
        ]
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return {
        "/v1/chat/completions": {"messages": chat, **options},
        "/v1/responses": {"input": responses, **options},
        "/v1/messages": {"messages": messages, **options},
    }


def answer_of(reply):
    """The text, and the prompt's tokens."""
    usage = reply["usage"]
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"], usage["prompt_tokens"]
    if "output" in reply:
        return reply["output"][0]["content"][0]["text"], usage["input_tokens"]
    return reply["content"][0]["text"], usage["input_tokens"] + usage["cache_read_input_tokens"]


def test_every_route_takes_images_and_only_inline_ones(llm, seeing, tmp_path, run):
    picture().save(path := tmp_path / "a.png")
    lines, expected = [], []
    with serving(served := sash.LLM(seeing("gemma4"))) as client:
        for where in ("question", "result"):
            asked = bodies(data_url(picture()), where)
            conversation = dict(asked["/v1/chat/completions"])
            out = llm.chat(conversation.pop("messages"), **conversation)
            assert out.stats.prompt_tokens > 60
            for route, body in asked.items():
                reply = client.post(route, json=body).json()
                assert answer_of(reply) == (out.text, out.stats.prompt_tokens)
                lines += [json.dumps({"custom_id": where + route, "url": route, "body": body})]
                expected += [(where + route, answer_of(reply))]
            counted = client.post("/v1/messages/count_tokens", json=asked["/v1/messages"])
            assert counted.json() == {"input_tokens": out.stats.prompt_tokens}
            for url in (str(path), path.as_uri(), f"{client.base_url}/health"):
                for route, body in bodies(url, where).items():
                    reply = client.post(route, json=body)
                    assert (reply.status_code, "must be inline" in reply.text) == (400, True)
        for images, message in BAD:
            urls = [x if isinstance(x, str) else data_url(x) for x in images]
            reply = client.post("/v1/chat/completions", json={"messages": [shows(*urls)]})
            assert (reply.status_code, message in reply.text) == (400, True)
        photo = encoded(picture(size=(4032, 3024)), "JPEG", quality=95)
        assert len(photo) > 12e6
        body = bodies(data_url(photo), "question")["/v1/messages"]
        assert client.post("/v1/messages", json=body).status_code == 200
        assert served.engine.stats().running == 0

    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    assert (
        run("batch", seeing("gemma4"), tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")[0] == 0
    )
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().split("\n")[:-1])
    assert {r["custom_id"]: answer_of(r["response"]["body"]) for r in results} == dict(expected)


def test_a_model_that_cannot_see_is_told_of_earlier_images(load):
    llm, answer = load("gemma2"), {"role": "assistant", "content": "No."}
    for url in (data_url(picture()), "https://example.com/a.png"):
        tokens = llm.inputs.chat_tokens([shows(url), answer, says("Why?")], {})
        assert tokens == llm.inputs.chat_tokens([says(NOTE), answer, says("Why?")], {})
    with pytest.raises(sash.SashError, match="message 0 has an image, but this model cannot see"):
        llm.chat([says(picture())])
    assert llm.chat([says(picture()), says("Never mind.")], max_tokens=1).tokens
    with serving(llm) as client:
        for where, status in (("result", 200), ("question", 400)):
            for route, body in bodies(data_url(picture()), where).items():
                assert client.post(route, json=body).status_code == status


def test_chat_takes_images_and_keeps_them_in_its_file(llm, seeing, run, tmp_path):
    paths = [tmp_path / "first.png", tmp_path / "it's second.png"]
    for seed, path in enumerate(paths):
        picture(seed).save(path)
    command = [
        "chat",
        seeing("gemma4"),
        "--max-tokens",
        5,
        "--temperature",
        0,
        "--resume",
        tmp_path / "chat",
    ]
    typed = f'One\n/image {paths[0]}\n/undo\n/image "{paths[1]}"\nTwo\n'.encode()
    assert run(*command, "--image", paths[0], stdin=typed)[0] == 0
    for path in paths:
        path.unlink()
    code, out, err = run(*command, stdin=b"Three\n")
    messages = []
    for question in (says(picture(0), "One"), says(picture(1), "Two"), says("Three")):
        reply = llm.chat([*messages, question], max_tokens=5, temperature=0)
        messages += [question, {"role": "assistant", "content": reply.text}]
    assert (code, out.rstrip("\n")) == (0, reply.text.rstrip("\n"))
    assert f"{reply.stats.prompt_tokens} prompt tokens (128 reused)" in err
    code, _, err = run(*command, "--image", tmp_path / "chat", "Four")
    assert (code, "is not PNG" in err) == (1, True)


def test_images_take_places_in_the_queue(seeing):
    body = {"messages": [shows(*[data_url(picture())] * 3)], "max_tokens": 1}
    with serving(sash.LLM(seeing("gemma4")), max_queue=4) as client:
        for others, status in ((0, 200), (1, 429)):
            client.service.queued = others
            assert client.post("/v1/chat/completions", json=body).status_code == status
