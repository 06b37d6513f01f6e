"""Reads an image as a viewer would show it, and resizes it. Pillow is imported on first use."""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from sash.errors import SashError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES, MAX_PIXELS = 32 << 20, 64 << 20
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}  # by EXIF
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_INLINE_ONLY = "an image must be inline, as a data: URL; Sash fetches no URL"


def image_bytes(source: object, opens_paths: bool) -> bytes:
    """From bytes, a `data:` URL or a path."""
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str) and source[:5].lower() == "data:":
        header, _, payload = source.partition(",")
        data = unquote_to_bytes(payload.encode(errors="replace"))
        if header.lower().endswith(";base64"):
            with _decoding():  # it skips white space, and takes either alphabet
                data = base64.urlsafe_b64decode(data + b"==")
    elif not opens_paths:
        raise SashError(f"{_INLINE_ONLY}, and the server opens no path")
    elif not isinstance(source, str | os.PathLike):
        raise SashError("an image must be a path, bytes, a data: URL or a Pillow image")
    elif re.match("https?://", str(source), re.IGNORECASE):
        raise SashError(f"{_INLINE_ONLY}; download it, and give its path")
    else:
        try:
            with Path(source).expanduser().open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", error)
            raise SashError(f"cannot read the image {str(source)[:200]}: {cause}") from error
    if len(data) > MAX_BYTES:
        raise SashError(f"the image has more than {MAX_BYTES:,} bytes")
    return data


def open_image(source: object, opens_paths: bool) -> "Image":
    """Reads only its header."""
    from PIL import Image, PngImagePlugin

    # Photoshop writes more metadata than the default allows. Their sum has a limit of its own.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_BYTES)
    if not isinstance(image := source, Image.Image):
        data = image_bytes(source, opens_paths)
        with _decoding():
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise SashError(
            f"the image has {image.width:,} x {image.height:,} pixels; the limit is {MAX_PIXELS:,}"
        )
    return image


def upright(image: "Image") -> "Image":
    """Decodes its first frame, turned as its EXIF data says, and with white behind it."""
    from PIL import ExifTags, Image

    with _decoding():
        image.load()
        orientation = None
        with suppress(Exception):  # viewers ignore EXIF data that is damaged
            orientation = _TURNS.get(image.getexif()[ExifTags.Base.Orientation])
        # `exif_transpose` would fail on any odd tag, since it writes them all back.
        image = image.transpose(Image.Transpose[orientation]) if orientation else image
        if image.mode.startswith("I;16"):  # which `convert` would clip
            image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        if not image.has_transparency_data:
            return image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
        flat, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        flat.paste(image, mask=image)
        flat.info = image.info
        return flat


def resized(image: "Image", size: tuple[int, int], resample: int) -> bytes:
    """The pixels of an `upright` image at that size, in sRGB."""
    from PIL import Image, ImageCms

    small = image.resize(size, Image.Resampling(resample))
    if embedded := image.info.get("icc_profile"):
        with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a profile that is damaged
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            if "sRGB" not in ImageCms.getProfileDescription(profile):
                srgb = ImageCms.createProfile("sRGB")
                small = ImageCms.profileToProfile(small, profile, srgb, outputMode="RGB") or small
    return small.convert("RGB").tobytes()


@contextmanager
def _decoding() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError as error:
        raise SashError("the image is damaged, or is not PNG, JPEG, WebP or GIF") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise SashError(f"the image has more than {MAX_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise SashError(f"the image is damaged: {error}") from error
