"""Brings HDR, wide gamuts and colour profiles to sRGB, which models are trained on."""

import io
import threading
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from dsv.media import Pixels

# Codes of ITU-T H.273.
_BT709, _LINEAR, _SRGB, _PQ, _HLG = 1, 8, 13, 16, 18
_WIDE_PRIMARIES = (_BT2020, _DCI_P3, _DISPLAY_P3) = (9, 11, 12)
# FFmpeg's conversion clips at reference white (0.58 in PQ, 0.75 in HLG), and its tone mapping turns
# white into mid grey. These curves leave shadows and midtones unchanged, and compress the
# highlights to fit under reference white.
_HIGHLIGHT_CURVES = {
    _PQ: "0/0 0.24/0.24 0.48/0.48 0.58/0.548 0.75/0.578 1/0.584",
    _HLG: "0/0 0.29/0.29 0.58/0.58 0.75/0.695 1/0.754",
}
_TILE_SIDE = 128
_lock = threading.Lock()


class ColourSpace(NamedTuple):
    primaries: int
    transfer: int


def space_to_convert(primaries: int, transfer: int) -> ColourSpace | None:
    """Returns the colour space to convert from, or None if the pixels can be treated as sRGB."""
    if transfer in _HIGHLIGHT_CURVES:
        known = primaries in (_BT709, *_WIDE_PRIMARIES)
        return ColourSpace(primaries if known else _BT2020, transfer)
    if primaries in _WIDE_PRIMARIES:
        return ColourSpace(primaries, _LINEAR if transfer == _LINEAR else _SRGB)
    return ColourSpace(_BT709, _LINEAR) if transfer == _LINEAR else None


def convert(signal: NDArray[np.uint16], space: ColourSpace) -> Pixels:
    """Converts 16-bit pixels, [height, width, 3], from `space` to 8-bit sRGB."""
    flat = signal.reshape(-1, 3)
    padded = np.pad(flat, ((0, -len(flat) % _TILE_SIDE**2), (0, 0)))
    tiles = []
    with _lock:
        graph = _converter(space)
        for tile in padded.reshape(-1, _TILE_SIDE, _TILE_SIDE, 3):
            frame = av.VideoFrame.from_ndarray(tile, "rgb48le")
            frame.color_primaries, frame.color_trc = space
            graph.vpush(frame)
            tiles.append(graph.vpull().to_ndarray())
    return np.concatenate(tiles).reshape(-1, 3)[: len(flat)].reshape(signal.shape).astype(np.uint8)


@cache
def _converter(space: ColourSpace) -> av.filter.Graph:
    """Returns a converter for fixed-size tiles. Building one takes seconds, so files share it."""
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=_TILE_SIDE,
        height=_TILE_SIDE,
        format=av.VideoFormat("rgb48le"),
        time_base=Fraction(1),
    )
    curve = _HIGHLIGHT_CURVES.get(space.transfer, "0/0 1/1")
    graph.link_nodes(
        source,
        graph.add("curves", all=curve, interp="pchip"),
        graph.add("scale", out_primaries="bt709", out_transfer="iec61966-2-1"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph


def apply_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Converts an L, RGB or CMYK image to sRGB, using its ICC profile if it has one."""
    transform = _profile_transform(profile, image.mode) if profile else None
    return transform.apply(image) if transform else image.convert("RGB")


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Threads share the transform.
        )
    except ImageCms.PyCMSError:
        return None  # Like image viewers, ignore a damaged or mismatched profile.
