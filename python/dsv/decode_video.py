"""`python -m dsv.decode_video`: turns generated or prepared clips into mp4 files."""

import argparse
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray

from dsv import command
from dsv.encoders import device_beside_trainer, open_encoder
from dsv.encoders.encoder import Encoder
from dsv.errors import DeviceMemoryError, UsageError
from dsv.media import Pixels, Sound
from dsv.media.write import write_mp4

_WATCHABLE_SIDE = 256
_DEFAULT_FPS = 16
_FLOAT_TYPES = {"F16": np.float16, "F32": np.float32, "F64": np.float64}


def read_tensor(path: Path, name: str) -> NDArray[np.float32]:
    """Reads one floating-point tensor of a small safetensors file."""
    try:
        tensor = dict(safetensors.deserialize(path.read_bytes()))[name]
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} cannot be read as safetensors: {error}") from error
    except KeyError:
        raise UsageError(f"{path} has no tensor called {name!r}") from None
    if tensor["dtype"] == "BF16":  # NumPy has no bfloat16, which is a float32's top 16 bits.
        halves = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32)
        return (halves << 16).view(np.float32).reshape(tensor["shape"])
    if tensor["dtype"] not in _FLOAT_TYPES:
        raise UsageError(f"{name} in {path} is {tensor['dtype']}; allowed: BF16, F16, F32, F64")
    values = np.frombuffer(tensor["data"], _FLOAT_TYPES[tensor["dtype"]])
    return values.astype(np.float32).reshape(tensor["shape"])


def decode(path: Path, encoder: Encoder) -> Pixels:
    video = read_tensor(path, "video")
    channels = encoder.space.channels
    if video.ndim != 4 or video.shape[0] != channels or video.size == 0:
        raise UsageError(
            f"{path} holds a video of shape {list(video.shape)}; expected [{channels}, T, H, W]. "
            "--model must be the one that the data was prepared with"
        )
    if not np.isfinite(video).all():
        raise UsageError(f"{path} holds values that are not finite")
    return encoder.decode_video(video)


def decode_sound(path: Path, encoder: Encoder) -> Sound | None:
    if not _holds(path, "audio"):
        return None
    audio = read_tensor(path, "audio")
    if audio.ndim != 3 or audio.size == 0 or not np.isfinite(audio).all():
        raise UsageError(
            f"{path} holds audio of shape {list(audio.shape)}; expected finite values of shape "
            "[tracks, latents, features]"
        )
    return encoder.decode_audio(audio)


def _fps(path: Path, encoder: Encoder) -> float | None:
    """Returns the frame rate that keeps the clip in sync with its sound, if that is known."""
    if _holds(path, "fps"):
        return float(read_tensor(path, "fps").item())
    return encoder.space.sound.fixed_fps if encoder.space.sound else None


def _holds(path: Path, name: str) -> bool:
    with safetensors.safe_open(path, "numpy") as file:
        return name in file.keys()  # noqa: SIM118 (it is not a mapping)


def side_by_side(left: Pixels, right: Pixels) -> Pixels:
    """Joins two videos. The shorter repeats its last frame, and the less tall is padded black."""
    frames, height = np.maximum(left.shape[:2], right.shape[:2])

    def pad(video: Pixels) -> Pixels:
        held = video[np.minimum(np.arange(frames), len(video) - 1)]
        border = height - video.shape[1]
        return np.pad(held, ((0, 0), (border // 2, border - border // 2), (0, 0), (0, 0)))

    return np.concatenate([pad(left), pad(right)], axis=2)


def _limit_gpu_memory(device: str | None, gib: float) -> None:
    import torch

    if device != "cpu" and torch.cuda.is_available():
        index = torch.device(device or "cuda").index or 0
        total = torch.cuda.get_device_properties(index).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1, gib * 2**30 / total), index)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dsv.decode_video",
        description="Decodes the tensor `video`, [C, T, H, W], of a safetensors file, and its "
        "`audio` if it has any.",
    )
    add = parser.add_argument
    add("clips", type=Path, nargs="+", metavar="CLIP")
    add("--out", type=Path, required=True, action="append", help="an mp4 file for each clip")
    add(
        "--fps",
        type=command.between(float, 0.01, 1000),
        default=_DEFAULT_FPS,
        help="the frame rate for clips that store none (default: %(default)s)",
    )
    add("--beside", type=Path, metavar="CLIP", help="another clip, shown on the right")
    add("--enlarge", action="store_true", help="scale the video up to about 256 pixels high")
    add("--comment", help="text to store in the mp4 files' metadata")
    add(
        "--memory-gib",
        type=command.between(float, 0.1, 65536),
        metavar="X",
        help="the GPU memory limit, in GiB; a clip that needs more is decoded on the CPU",
    )
    command.add_model_arguments(parser)
    arguments = parser.parse_args(argv)
    if len(arguments.out) != len(arguments.clips):
        parser.error("give one --out for each clip")

    device = device_beside_trainer(arguments.model, arguments.device)
    encoder = open_encoder(arguments.model, device)
    if arguments.memory_gib and arguments.model:
        _limit_gpu_memory(device, arguments.memory_gib)
    for clip, out in zip(arguments.clips, arguments.out, strict=True):
        try:
            frames, sound = decode(clip, encoder), decode_sound(clip, encoder)
        except DeviceMemoryError:
            if not arguments.memory_gib:
                raise
            encoder = open_encoder(arguments.model, "cpu")
            frames, sound = decode(clip, encoder), decode_sound(clip, encoder)
        if arguments.beside:
            frames = side_by_side(frames, decode(arguments.beside, encoder))
        if arguments.enlarge:
            factor = max(1, _WATCHABLE_SIDE // frames.shape[1])
            frames = frames.repeat(factor, axis=1).repeat(factor, axis=2)
        write_mp4(out, frames, _fps(clip, encoder) or arguments.fps, arguments.comment, sound)
    return 0


if __name__ == "__main__":
    command.run(main)
