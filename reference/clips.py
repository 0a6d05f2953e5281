"""Real clips for tests and benchmarks, unpacked from the Debian packages that carry them.

As a script, `python reference/clips.py DIR` fills DIR with the clips and their captions.
`--held-back` selects a second set, which is never used to tune DSV's settings.
"""

import argparse
import fcntl
import gzip
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class RealClip(NamedTuple):
    package: str
    frames: int
    caption: str


_IMAGEIO = "python3-imageio"  # BSD
_FORENSICS = "forensics-samples-files"  # CC-BY-SA
_KIVY = "python-kivy-examples"  # CC0
_HELLO = "A screen recording of a desktop with a webcam picture and a terminal."

REAL_CLIPS = {
    "cockatoo.mp4": RealClip(_IMAGEIO, 280, "A white cockatoo peers into the camera."),
    "realshort.mp4": RealClip(_IMAGEIO, 36, "A handheld shot of a plant by a window."),
    "VID_20191220_170832.mp4": RealClip(_FORENSICS, 41, "A phone video of a dog indoors."),
    "movie-hello.mp4": RealClip(_FORENSICS, 249, _HELLO),
    "movie-hello.avi": RealClip(_FORENSICS, 208, _HELLO),
    "movie-hello.mpeg": RealClip(_FORENSICS, 249, _HELLO),
    "movie-hello.ogg": RealClip(_FORENSICS, 242, _HELLO),
    "cityCC0.mpg": RealClip(_KIVY, 190, "Lit office towers at night, seen from below."),
}

_OPENCV = "opencv-doc"  # Apache-2.0 and BSD
HELD_BACK_CLIPS = {
    "vtest.avi": RealClip(_OPENCV, 795, "People walk along a campus road, seen from above."),
    "box.mp4": RealClip(_OPENCV, 455, "A hand moves a yellow box over a table."),
    "cup.mp4": RealClip(_OPENCV, 217, "A hand turns a black flask before a white wall."),
    "tree.avi": RealClip(_OPENCV, 68, "A green tree sways behind a bright window."),
}


class ClipsUnavailableError(RuntimeError):
    """The packages cannot be downloaded here."""


def real_clips(*, held_back: bool = False) -> Path:
    """A cached folder of every clip beside its caption. Treat it as read-only."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("DSV_CACHE") or user_cache / "dsv")
    clips = HELD_BACK_CLIPS if held_back else REAL_CLIPS
    folder = cache / ("held-back-clips" if held_back else "real-clips")
    folder.mkdir(parents=True, exist_ok=True)
    with (cache / "real-clips.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, clip in clips.items():
            if not (folder / name).exists():
                _unpack(clip.package, clips, folder)
            sidecar = (folder / name).with_suffix(".txt")
            if not sidecar.exists() or sidecar.read_text() != clip.caption:
                sidecar.write_text(clip.caption)
    return folder


def _unpack(package: str, clips: dict[str, RealClip], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        try:
            subprocess.run(
                ["apt-get", "download", package], cwd=scratch, check=True, capture_output=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            detail = getattr(error, "stderr", b"").decode().strip() or error
            raise ClipsUnavailableError(
                f"cannot download {package} (try `apt-get update`): {detail}"
            ) from error
        (archive,) = Path(scratch).glob("*.deb")
        subprocess.run(["dpkg-deb", "--extract", archive, scratch], check=True)
        for name, clip in clips.items():
            if clip.package == package:
                for packed in Path(scratch).rglob(f"{name}.gz"):
                    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
                found = (path for path in Path(scratch).rglob(name) if not path.is_symlink())
                min(found).replace(folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held-back", action="store_true")
    options = parser.parse_args()
    shutil.copytree(real_clips(held_back=options.held_back), options.folder, dirs_exist_ok=True)
