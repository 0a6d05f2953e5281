"""Decodes stills and animations with Pillow."""

import math
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import av
import numpy as np
from PIL import Image, ImageOps, ImageSequence

from dsv.errors import UnusableSourceError
from dsv.media import Box, Frame, Pixels, Size, View, colour

MAX_PIXELS = 8192 * 8192
_FALLBACK_MILLISECONDS = 40
_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
_HEAD_BYTES = 4096

Image.MAX_IMAGE_PIXELS = None  # We apply MAX_PIXELS instead, after scaling a large JPEG down.


def image_frames(file: BinaryIO, view: View) -> Iterator[Frame]:
    """Yields an image's frames. Raises UnidentifiedImageError if Pillow cannot read the format."""
    head = file.read(_HEAD_BYTES)
    if head[4:8] == b"ftyp" and head[8:11] != b"avi":
        import pillow_heif

        pillow_heif.register_heif_opener()
    with Image.open(file) as image:
        if image.width * image.height > MAX_PIXELS and view.crop is None:
            image.draft(None, (image.width // 2, image.height // 2))
        space = _tagged_space(image, file, head)
        # The further pictures of a JPEG or TIFF are previews or pages, not motion.
        pictures = ImageSequence.Iterator(image) if image.format in _ANIMATED_FORMATS else [image]
        seconds = 0.0
        for number, picture in enumerate(pictures):
            check_size(picture.width, picture.height)
            upright = _to_eight_bits(ImageOps.exif_transpose(picture))
            if view.crop:
                check_crop(view.crop, Size(*upright.size))
                upright = upright.crop(view.crop)
            profile = picture.info.get("icc_profile")
            render = partial(fit_picture, upright, profile or space, view.background)
            yield Frame(number, seconds, Size(*upright.size), render)
            seconds += (picture.info.get("duration") or _FALLBACK_MILLISECONDS) / 1000


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        side = math.isqrt(MAX_PIXELS)
        raise UnusableSourceError(f"is {width}x{height}, more pixels than {side}x{side}; shrink it")


def check_crop(crop: Box, size: Size) -> None:
    if crop.right > size.width or crop.bottom > size.height:
        raise UnusableSourceError(
            f"is {size}, but its row's crop reaches to {crop.right}x{crop.bottom}; "
            "if the files are cropped already, give --whole-files"
        )


def fit_picture(
    picture: Image.Image, colours: bytes | colour.ColourSpace | None, background: str, size: Size
) -> Pixels:
    """Scales and crops a picture to `size`, and converts it from `colours` to sRGB."""
    # Pillow weights colours by their alpha as it scales, so hidden ones do not bleed.
    fitted = ImageOps.fit(picture, size, Image.Resampling.BICUBIC)
    has_alpha = fitted.mode.endswith("A")
    opaque = fitted.convert(fitted.mode[:-1]) if has_alpha else fitted
    if isinstance(colours, colour.ColourSpace):
        signal = np.asarray(opaque.convert("RGB")).astype(np.uint16) * np.uint16(257)
        rgb = Image.fromarray(colour.convert(signal, colours))
    else:
        rgb = colour.apply_profile(opaque, colours)
    if has_alpha:
        rgb = Image.composite(rgb, Image.new("RGB", size, background), fitted.getchannel("A"))
    return np.asarray(rgb)


def _tagged_space(image: Image.Image, file: BinaryIO, head: bytes) -> colour.ColourSpace | None:
    """Returns the colour space from video-style tags, which newer formats use instead of ICC."""
    if tags := image.info.get("nclx_profile"):
        return colour.space_to_convert(tags["color_primaries"], tags["transfer_characteristics"])
    if image.format != "AVIF" and not (image.format == "PNG" and b"cICP" in head):
        return None
    position = file.tell()
    file.seek(0)
    with av.open(file, "r") as container:  # Pillow does not report these formats' tags.
        codec = container.streams.video[0].codec_context
        space = colour.space_to_convert(codec.color_primaries, codec.color_trc)
    file.seek(position)
    return space


def _to_eight_bits(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clamp these to 255 rather than scale them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        # 32-bit images do not state their range, so it is guessed. Rendered images can exceed 1.
        peak = 65535 if image.mode.startswith("I;16") else values.max()
        white = next((top for top in (1, 255, 65535) if peak <= (16 if top == 1 else top)), peak)
        return Image.fromarray((values / white * 255).clip(0, 255).round().astype(np.uint8))
    grey = image.mode in ("1", "L", "LA")
    mode = "CMYK" if image.mode == "CMYK" else "L" if grey else "RGB"
    mode += "A" * image.has_transparency_data
    return image if image.mode == mode else image.convert(mode)
