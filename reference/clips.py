"""Real clips for tests and benchmarks, unpacked from the Debian packages that carry them.

As a script, `python reference/clips.py DIR` fills DIR with them and their captions.
"""

import fcntl
import os
import shutil
import subprocess
import sys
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


class ClipsUnavailableError(RuntimeError):
    """The packages cannot be downloaded here."""


def real_clips() -> Path:
    """A cached folder of every clip beside its caption. Treat it as read-only."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("DSV_CACHE") or user_cache / "dsv")
    folder = cache / "real-clips"
    folder.mkdir(parents=True, exist_ok=True)
    with (cache / "real-clips.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, clip in REAL_CLIPS.items():
            if not (folder / name).exists():
                _unpack(clip.package, folder)
            sidecar = (folder / name).with_suffix(".txt")
            if not sidecar.exists() or sidecar.read_text() != clip.caption:
                sidecar.write_text(clip.caption)
    return folder


def _unpack(package: str, folder: Path) -> None:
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
        for name, clip in REAL_CLIPS.items():
            if clip.package == package:
                found = (path for path in Path(scratch).rglob(name) if not path.is_symlink())
                min(found).replace(folder / name)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: python reference/clips.py DIR")
    shutil.copytree(real_clips(), sys.argv[1], dirs_exist_ok=True)
    print(f"Copied {len(REAL_CLIPS)} clips to {sys.argv[1]}")
