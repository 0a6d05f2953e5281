"""`python -m dsv.demo_clips DIR`: captioned clips of shapes that move over a drifting landscape.

Like real video, the clips have smooth regions, edges and lasting objects, so attention is sparse.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dsv import command
from dsv.media import Pixels
from dsv.media.write import write_mp4

Field = NDArray[np.float64]

_SIDE = 96
_FRAMES = 32
_FPS = 16

_COLOURS = {
    "red": (225, 40, 35),
    "yellow": (250, 220, 40),
    "white": (245, 245, 245),
    "purple": (150, 50, 200),
    "orange": (250, 140, 20),
}
# Distance from the centre, in units of the shape's radius.
_SHAPES: dict[str, Callable[[Field, Field], Field]] = {
    "ball": np.hypot,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) * 1.15,
    "diamond": lambda x, y: (abs(x) + abs(y)) * 0.85,
}
# The centre's (x, y) as time runs from 0 to 1.
_MOTIONS: dict[str, Callable[[Field], tuple[Field, Field]]] = {
    "bounces to the right": lambda t: (0.15 + 0.7 * t, 0.7 - 0.45 * abs(np.sin(2 * np.pi * t))),
    "glides to the left": lambda t: (0.85 - 0.7 * t, 0.4 + 0.05 * np.sin(4 * np.pi * t)),
    "flies in a circle": lambda t: (
        0.5 + 0.28 * np.cos(2 * np.pi * t),
        0.45 + 0.25 * np.sin(2 * np.pi * t),
    ),
    "rises": lambda t: (0.4 + 0.2 * t, 0.85 - 0.7 * t),
}
# Sky at the top, sky at the horizon, ground.
_LANDSCAPES = {
    "green hills": ((60, 130, 230), (190, 225, 250), (50, 150, 60)),
    "dunes at sunset": ((70, 40, 110), (250, 150, 90), (150, 95, 50)),
    "the sea at night": ((5, 5, 30), (40, 55, 110), (15, 60, 120)),
}


def _blend(under: Field, over: Field, share: Field) -> Field:
    return np.asarray(under + (over - under) * share.clip(0, 1)[..., None])


def render_clip(colour: str, shape: str, motion: str, landscape: str) -> Pixels:
    """Returns [frames, height, width, 3]."""
    side = np.linspace(0, 1, _SIDE)
    t, y, x = np.meshgrid(np.linspace(0, 1, _FRAMES), side, side, indexing="ij", sparse=True)
    top, horizon, ground = np.array(_LANDSCAPES[landscape], dtype=np.float64)

    skyline = 0.66 + 0.06 * np.sin(7 * x + 3 * t) + 0.025 * np.sin(17 * x + 7 * t)
    ridges = 1 + 0.18 * np.sin(45 * (y - skyline))
    scene = _blend(top, horizon, y / 0.7)
    scene = _blend(scene, ground * ridges[..., None], (y - skyline) * _SIDE)

    centre_x, centre_y = _MOTIONS[motion](t)
    radius = 0.16
    across, down = (x - centre_x) / radius, (y - centre_y) / radius
    lit = np.array(_COLOURS[colour]) * (0.88 - 0.1 * (across + down))[..., None]
    scene = _blend(scene, lit, (1 - _SHAPES[shape](across, down)) * radius * _SIDE)
    return scene.clip(0, 255).astype(np.uint8)


def write_clips(folder: Path, count: int) -> None:
    """Writes `count` different clips, each beside its caption."""
    colours, shapes, motions, landscapes = [*_COLOURS], [*_SHAPES], [*_MOTIONS], [*_LANDSCAPES]
    for index in range(count):
        colour, shape, motion = (names[index % len(names)] for names in (colours, shapes, motions))
        landscape = landscapes[index // 2 % len(landscapes)]
        video = folder / f"{index:02}-{colour}-{shape}.mp4"
        write_mp4(video, render_clip(colour, shape, motion, landscape), _FPS)
        article = "An" if colour[0] in "aeiou" else "A"
        video.with_suffix(".txt").write_text(
            f"{article} {colour} {shape} {motion} over {landscape}.\n"
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dsv.demo_clips", description="Generates short captioned clips."
    )
    parser.add_argument("folder", type=Path, help="where to write them")
    parser.add_argument(
        "--count", type=command.between(int, 1, 60), default=6, help="how many (default: 6)"
    )
    arguments = parser.parse_args()
    write_clips(arguments.folder, arguments.count)
    print(f"Wrote {arguments.count} captioned clips to {arguments.folder}")
    return 0


if __name__ == "__main__":
    command.run(main)
