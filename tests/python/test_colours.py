"""Whatever a file's colour space, depth or alpha, the clip holds what a viewer would show."""

import struct
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from tests.support.videos import write_video

RED, GREEN = (200, 60, 40), (60, 180, 80)
CHROMATICITIES = {
    "bt709": [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    "smpte432": [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
    "bt2020": [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],
}
LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020nc": (0.2627, 0.0593)}
# XYZ under D50, as each profile's publisher gives it.
COLORANTS = {
    "display p3": [(0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)],
    "adobe rgb": [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)],
    "srgb": [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)],
}
PROFILE_GAMMA = 563 / 256


def stripes(colours, width=64, height=64):
    row = np.repeat(np.asarray(colours, float), -(-width // len(colours)), axis=0)[:width]
    return np.broadcast_to(row, (height, *row.shape))


def read_stripes(result, name, count):
    first = result.levels(name)[0]
    return first[len(first) // 2, ((np.arange(count) + 0.5) * first.shape[1] / count).astype(int)]


def as_image(levels):
    return Image.fromarray(stripes(levels).round().astype(np.uint8))


def linear(levels):
    signal = np.asarray(levels) / 255
    return np.where(signal > 0.04045, ((signal + 0.055) / 1.055) ** 2.4, signal / 12.92)


def srgb_signal(light):
    return np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)


def in_primaries(light, name):
    def to_xyz(points):
        matrix = np.array([(x, y, 1 - x - y) for x, y in points]).T
        return matrix * np.linalg.solve(matrix, [0.3127 / 0.329, 1, 0.3583 / 0.329])

    return light @ (np.linalg.inv(to_xyz(CHROMATICITIES[name])) @ to_xyz(CHROMATICITIES["bt709"])).T


def pq_signal(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg_signal(nits):
    luminance = np.maximum(nits @ [0.2627, 0.678, 0.0593], 1e-9)[..., None] / 1000
    scene = nits / 1000 * luminance ** (1 / 1.2 - 1)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene > 1 / 12, upper, np.sqrt(3 * scene))


def write_signal(path, signal, matrix, size=(64, 64), **tags):
    """Converts R'G'B' to 10-bit Y'CbCr here, so that FFmpeg is not checked against itself."""
    red, blue = LUMA[matrix]
    rgb = stripes(signal, *size)
    luma = rgb @ [red, 1 - red - blue, blue]
    differences = (rgb[..., 2] - luma) / (2 - 2 * blue), (rgb[..., 0] - luma) / (2 - 2 * red)
    frame = av.VideoFrame(*size, "yuv444p10le")
    values = (64 + 876 * luma, *(512 + 896 * difference for difference in differences))
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, "<u2").reshape(size[1], -1)[:, : size[0]] = value.round()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 24, {"qp": "0", "preset": "ultrafast", **tags})
        stream.width, stream.height, stream.pix_fmt = *size, frame.format.name
        for number in range(6):
            frame.pts, frame.time_base = number, Fraction(1, 24)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def icc_profile(name):
    def xyz(values):
        return b"XYZ " + struct.pack(">4x3i", *(round(value * 65536) for value in values))

    white = xyz((0.9642, 1, 0.8249))
    curve = b"curv" + struct.pack(">4xIH2x", 1, int(PROFILE_GAMMA * 256))
    tags = [(b"wtpt", white)]
    for channel, colorant in zip(b"rgb", COLORANTS[name], strict=True):
        tags += [(b"%cXYZ" % channel, xyz(colorant)), (b"%cTRC" % channel, curve)]
    offsets = np.cumsum([132 + 12 * len(tags), *(len(data) for _, data in tags)])
    header = bytearray(128)
    struct.pack_into(">I4xB3x12s", header, 0, offsets[-1], 2, b"mntrRGB XYZ ")
    header[36:40], header[68:80] = b"acsp", white[8:]
    table = [struct.pack(">4sII", t, at, len(d)) for (t, d), at in zip(tags, offsets, strict=False)]
    return b"".join([header, struct.pack(">I", len(tags)), *table, *(data for _, data in tags)])


@pytest.mark.parametrize(
    ("transfer", "encode"), [("smpte2084", pq_signal), ("arib-std-b67", hlg_signal)]
)
def test_hdr_is_tone_mapped(clips, prepare, transfer, encode):
    colour = in_primaries(linear([160, 60, 40]), "bt2020") * 203
    nits = np.array([*([grey] * 3 for grey in (0, 26, 203, 400, 1000)), colour])
    tags = {"color_trc": transfer, "color_primaries": "bt2020", "colorspace": "bt2020nc"}
    write_signal(clips / "a.mp4", encode(nits), "bt2020nc", **tags)
    black, grey, white, bright, peak, colour = read_stripes(prepare(clips), "a.mp4", 6)
    assert black.max() <= 6
    assert grey == pytest.approx([100] * 3, abs=8)
    assert 210 <= white.min() < bright.min() - 8 < peak.min() - 12
    assert colour == pytest.approx([160, 60, 40], abs=8)


def test_display_p3_tags_are_applied_in_videos_and_photos(clips, prepare):
    signal = srgb_signal(in_primaries(linear([RED, GREEN]), "smpte432"))
    tags = {"color_trc": "bt709", "color_primaries": "smpte432", "colorspace": "bt709"}
    write_signal(clips / "a.mp4", signal, "bt709", **tags)
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([12, 13, 0, 1]))
    as_image(signal * 255).save(clips / "a.png", pnginfo=chunks)
    pillow_heif.from_pillow(as_image(signal * 255)).save(
        clips / "a.heic", quality=95, color_primaries=12, transfer_characteristics=13
    )
    result = prepare(clips)
    for name in ("a.mp4", "a.png", "a.heic"):
        assert read_stripes(result, name, 2) == pytest.approx(np.array([RED, GREEN]), abs=6), name


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [
        ((1280, 720), "bt709", {}),
        ((720, 1280), "bt709", {}),
        ((1280, 536), "bt709", {}),
        ((720, 576), "bt601", {}),
        ((480, 854), "bt601", {}),
        ((1280, 720), "bt601", {"colorspace": "smpte170m"}),
        ((320, 240), "bt709", {"colorspace": "bt709"}),
    ],
)
def test_without_tags_hd_is_bt709_and_sd_is_bt601(clips, prepare, size, matrix, tags):
    write_signal(clips / "a.mp4", np.array([RED, GREEN]) / 255, matrix, size, **tags)
    assert read_stripes(prepare(clips), "a.mp4", 2) == pytest.approx(np.array([RED, GREEN]), abs=3)


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("a.jpg", "display p3"),
        ("a.png", "adobe rgb"),
        ("a.webp", "adobe rgb"),
        ("a.heic", "display p3"),
    ],
)
def test_a_colour_profile_is_applied(clips, prepare, name, profile):
    light = linear([RED, GREEN]) @ COLORANTS["srgb"] @ np.linalg.inv(COLORANTS[profile])
    pillow_heif.register_heif_opener()
    image = as_image(light ** (1 / PROFILE_GAMMA) * 255)
    image.save(clips / name, quality=98, icc_profile=icc_profile(profile))
    as_image([RED, GREEN]).save(clips / "damaged.png", icc_profile=b"no profile")
    result = prepare(clips)
    for source in (name, "damaged.png"):
        assert read_stripes(result, source, 2) == pytest.approx(np.array([RED, GREEN]), abs=4)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "qtrle", "argb"),
        ("a.mov", "png", "rgba"),
        ("a.mkv", "ffv1", "yuva420p"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_transparent_video_is_shown_over_white(clips, prepare, name, codec, pixel_format):
    pixels = stripes([(0, 255, 0, 0), (0, 0, 0, 128), (*RED, 255)]).astype(np.uint8)
    write_video(clips / name, np.stack([pixels] * 6), codec=codec, pixel_format=pixel_format)
    expected = np.array([[255] * 3, [127] * 3, RED])
    assert read_stripes(prepare(clips), name, 3) == pytest.approx(expected, abs=5)


@pytest.mark.parametrize(
    ("values", "kind"),
    [([0, 0.5, 1], "f4"), ([0, 127.5, 255], "f4"), ([0, 32768, 65535], "i4"), ([-1, 0.5, 3], "f4")],
)
def test_deep_images_keep_their_range(clips, prepare, values, kind):
    Image.fromarray(stripes(values).astype(kind)).save(clips / "a.tif")
    assert read_stripes(prepare(clips), "a.tif", 3)[:, 0] == pytest.approx([0, 128, 255], abs=1)


def test_a_floating_point_render_is_linear_light(clips, prepare):
    frame = av.VideoFrame.from_ndarray(stripes(linear([RED, GREEN])).astype("f4"), "gbrpf32le")
    codec = av.CodecContext.create("exr", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 64, 64, "gbrpf32le", Fraction(1)
    (clips / "a.exr").write_bytes(bytes(codec.encode(frame)[0]))
    assert read_stripes(prepare(clips), "a.exr", 2) == pytest.approx(np.array([RED, GREEN]), abs=6)


@pytest.mark.parametrize(("name", "tile_size"), [("a.heic", 0), ("phone.HEIF", 64)])
def test_heic_photos_are_read_whole(clips, prepare, name, tile_size):
    image = as_image([RED, GREEN]).resize((128, 128), Image.Resampling.NEAREST)
    pillow_heif.from_pillow(image).save(clips / name, quality=95, tile_size=tile_size)
    assert read_stripes(prepare(clips), name, 2) == pytest.approx(np.array([RED, GREEN]), abs=4)
