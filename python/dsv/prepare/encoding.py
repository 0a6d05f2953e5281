"""Makes the tensor files of one source, at one size and length."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import PIL
import safetensors.numpy
from numpy.typing import NDArray

from dsv import media
from dsv.datasets.dataset import Source
from dsv.encoders.encoder import Encoder, Tensors, of_caption
from dsv.errors import UnreachableSourceError, UnusableSourceError
from dsv.media import Frame, View
from dsv.media.bars import find_bars, without_bars
from dsv.media.read import read_frames
from dsv.media.sound import Soundtrack, find_sidecar, open_soundtrack
from dsv.media.storage import FrameFolder, Media
from dsv.prepare import thumbnails
from dsv.prepare.cutting import Cut, Cutter
from dsv.prepare.folder import PreparedFolder
from dsv.prepare.journal import Record, StoredClip
from dsv.prepare.manifest import DIGEST_DIGITS, VIDEO_SHAPE
from dsv.prepare.masks import MaskReader, to_cells
from dsv.prepare.options import ClipOptions

_MASK = "mask"
_SAMPLED_BYTES = 1 << 20
# Editors give a muted video a track of zeros, or of dither that is no louder than this.
_SILENCE = 1e-4
_MOST_UNHEARD = 0.05  # The report warns if more than this fraction of a source has no sound.
_CUTTING_MODULES = ("buckets", "cutting", "masks", "motion")


class EncodedCaptions(NamedTuple):
    key: str
    texts: Sequence[str]
    tensors: Tensors  # Those of caption n after the first have ".n" added to their names.
    notes: list[tuple[str, str]]


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:DIGEST_DIGITS]


@cache
def decoding_version() -> str:
    """Hashes the decoding and cutting code, so that clips are prepared again when it changes."""
    reading = (path for path in Path(media.__file__).parent.glob("*.py") if path.stem != "write")
    cutting = (Path(__file__).with_name(f"{name}.py") for name in _CUTTING_MODULES)
    sources = [path.read_text(encoding="utf-8") for path in (*sorted(reading), *cutting)]
    return key_of(sources, av.ffmpeg_version_info, PIL.__version__)


class SourceEncoder:
    """`encode` and `recaption` are thread-safe, and end early once `stopping` is set."""

    def __init__(
        self, encoder: Encoder, variants: Sequence[ClipOptions], folder: PreparedFolder
    ) -> None:
        self._encoder = encoder
        self._folder = folder
        self.variant_keys = [
            key_of(decoding_version(), encoder.space.fingerprint, asdict(options))
            for options in variants
        ]
        self.empty_caption_key = key_of(encoder.space.fingerprint)
        self.can_recaption = not encoder.space.captions_see_first_frame
        self.stopping = threading.Event()

    def keys(self, source: Source) -> list[str]:
        """Returns a cache key for each size and length. Raises UnreachableSourceError."""
        if source.media is None:
            return [key_of(variant, source.name) for variant in self.variant_keys]
        try:
            stamps = [source.media.stamp(), source.mask and source.mask.stamp()]
            if self._encoder.space.sound and (sidecar := find_sidecar(source.media)):
                stamps.append(sidecar.stamp())
        except OSError as error:
            raise UnreachableSourceError(f"cannot be read: {error.strerror}") from error
        own = source.name, stamps, source.segment, source.crop
        return [key_of(variant, own) for variant in self.variant_keys]

    def encode_captions(self, captions: Sequence[str]) -> EncodedCaptions:
        tensors = {
            of_caption(name, number): tensor
            for number, caption in enumerate(captions)
            for name, tensor in self._encoder.encode_caption(caption).items()
        }
        longest = max(map(self._encoder.count_tokens, captions))
        limit = self._encoder.space.text_tokens
        note = f"its caption has {longest} tokens, and the model reads only the first {limit}"
        notes = [("caption", note)] * (longest > limit)
        return EncodedCaptions(key_of(captions), captions, tensors, notes)

    def empty_caption(self) -> Record:
        """Returns the record of the empty caption, which has one file of text tensors only."""
        key = self.empty_caption_key
        if (record := self._folder.find(key)) is None:
            captions = self.encode_captions([""])
            record = _blank_record(key, captions)
            file, size = self._folder.store(captions.tensors, 0)
            record["clips"] = [StoredClip(file=file, bytes=size, shape=[], fps=0, source_frames=[])]
            record["tensors"] = sorted(captions.tensors)
            self._folder.keep(record)
        return record

    def encode(
        self, key: str, source: Source, options: ClipOptions, captions: EncodedCaptions
    ) -> Record:
        """Encodes a source. Errors go in the record's `reason`, except UnreachableSourceError."""
        record = _blank_record(key, captions)
        if source.media is None:
            return self._fill_prompt(record, options, captions)
        try:
            self._fill(record, source, options, captions)
        except MemoryError:
            raise UnreachableSourceError("there is not enough memory for it") from None
        except UnreachableSourceError:
            raise
        except UnusableSourceError as error:
            written = [clip["file"] for clip in record["clips"]]
            record = _blank_record(key, captions)
            record["reason"], record["unused"] = str(error), written
        return record

    def recaption(self, earlier: Record, captions: EncodedCaptions) -> Record:
        """Rewrites a record's clips with new captions, without decoding the video again."""
        record = earlier.copy()
        record.update({"captions_key": captions.key, "caption_notes": captions.notes, "clips": []})
        kept = (*earlier["tensors"], _MASK, thumbnails.TENSOR_NAME)
        for index, clip in enumerate(earlier["clips"]):
            if clip["file"] in earlier["unused"]:
                record["clips"].append(clip)
                continue
            stored = safetensors.numpy.load((self._folder.path / clip["file"]).read_bytes())
            tensors = {name: stored[name] for name in kept if name in stored}
            file, size = self._folder.store(tensors | captions.tensors, index)
            record["clips"].append(clip | {"file": file, "bytes": size})
        return record

    def _fill_prompt(
        self, record: Record, options: ClipOptions, captions: EncodedCaptions
    ) -> Record:
        """Stores a prompt with the shape and the frame rate of the clip to generate from it."""
        space, (width, height), fps = self._encoder.space, options.size, options.fps or 0
        frames = len(space.cell_starts(options.frames))
        shape = [space.channels, frames, height // space.stride[1], width // space.stride[2]]
        tensors = {VIDEO_SHAPE: np.array(shape), "fps": np.array([fps], np.float32)}
        file, size = self._folder.store(tensors | captions.tensors, 0)
        span = [0, options.frames]
        clip = StoredClip(file=file, bytes=size, shape=shape, fps=fps, source_frames=span)
        return record | {"clips": [clip], "tensors": sorted(tensors)}

    def _fill(
        self, record: Record, source: Source, options: ClipOptions, captions: EncodedCaptions
    ) -> None:
        assert source.media is not None
        space = self._encoder.space
        view = View(source.segment, source.crop)
        view = view._replace(folder_fps=options.fps) if options.fps else view
        any_weight = False
        heard: list[float] = []  # The share of each clip that has sound. Stills are left out.
        pixels_digest = hashlib.sha256()
        with ExitStack() as stack:
            bars = find_bars(self._frames(source.media, view, stack)) if options.crop_bars else None

            def frames(stored: Media, view: View) -> Iterator[Frame]:
                whole = self._frames(stored, view, stack)
                return without_bars(whole, bars) if bars else whole

            video, track = frames(source.media, view), None
            if space.sound:
                # Reading a frame first lets a broken file be reported as a broken video.
                video = chain(list(islice(video, 1)), video)
                track = stack.enter_context(open_soundtrack(source.media, space.sound.rate))
            cutter = Cutter(options, space, has_sound=track is not None)
            mask_view = view._replace(segment=None, background="black")
            masks = MaskReader(frames(source.mask, mask_view)) if source.mask else None
            for index, cut in enumerate(cutter.cut(video)):
                pixels_digest.update(cut.pixels.tobytes())
                tensors: dict[str, NDArray[Any]] = {**self._encoder.encode_clip(cut.pixels)}
                if space.sound:
                    tensors |= self._encode_sound(cut, track, cutter.origin)
                    heard += [float(tensors["audio_mask"].mean())] * (len(cut.pixels) > 1)
                if space.captions_see_first_frame:
                    tensors |= self._encoder.encode_captions_after(cut.pixels[0], captions.texts)
                record["tensors"] = sorted(name for name in tensors if "." not in name)
                shape = tensors["video"].shape
                weights = masks.weights(cut, cutter.source_size) if masks else None
                if weights is not None:
                    tensors[_MASK] = to_cells(weights, space)
                    any_weight |= bool(weights.any())
                tensors[thumbnails.TENSOR_NAME] = thumbnails.make_thumbnail(cut.pixels, weights)
                file, size = self._folder.store(tensors | captions.tensors, index)
                span = [cut.numbers[0], cut.numbers[-1] + 1]
                record["clips"].append(
                    StoredClip(
                        file=file, bytes=size, shape=list(shape), fps=cut.fps, source_frames=span
                    )
                )
        # Two digests detect duplicates. The pixels' digest matches a copy in another container
        # format, and the file's digest matches a copy that was cut into different clips.
        record["digests"] = [pixels_digest.hexdigest()[:DIGEST_DIGITS], *_file_digest(source.media)]
        record["notes"] = [*cutter.notes(), *_notes_on_sound(heard, track)]
        if masks and not any_weight:
            record["notes"].append(("mask", "its mask is all black, so nothing is learnt from it"))

    def _encode_sound(self, cut: Cut, track: Soundtrack | None, origin: float) -> Tensors:
        """Encodes a clip's sound, or silence if it has none, as the models always need audio."""
        space, frames = self._encoder.space, len(cut.pixels)
        assert space.sound is not None
        fps = space.sound.fixed_fps or cut.fps
        latents = space.sound.count_latents(frames, fps)
        length = latents * space.sound.hop
        samples, recorded = np.zeros((2, length), np.float32), np.zeros(length, np.bool_)
        if track and frames > 1:
            samples, recorded = track.excerpt(origin, cut.start, length)
            recorded &= np.abs(samples).max() > _SILENCE
        return {
            "audio": self._encoder.encode_audio(samples),
            "audio_mask": recorded.reshape(latents, -1).mean(axis=1).astype(np.float16),
            "fps": np.array([fps], np.float32),
        }

    def _frames(self, stored: Media, view: View, stack: ExitStack) -> Iterator[Frame]:
        for frame in stack.enter_context(closing(read_frames(stored, view))):
            if self.stopping.is_set():
                raise CancelledError
            yield frame


def _notes_on_sound(heard: list[float], track: Soundtrack | None) -> Iterator[tuple[str, str]]:
    fault = track and track.fault
    if heard and not any(heard):
        yield "silent", fault or ("its sound track is silent" if track else "has no sound track")
    elif heard and ((unheard := 1 - sum(heard) / len(heard)) > _MOST_UNHEARD or fault):
        yield "sound", f"has no sound for {unheard:.0%} of its time" + f": {fault}" * bool(fault)


def _file_digest(stored: Media) -> Iterator[str]:
    """Hashes only the file's size and both ends, since a long film may be listed many times."""
    if isinstance(stored, FrameFolder):
        return
    try:
        with stored.open() as file:
            digest = hashlib.sha256(file.read(_SAMPLED_BYTES))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _SAMPLED_BYTES))
            digest.update(file.read() + str(size).encode())
    except OSError as error:
        raise UnreachableSourceError(f"cannot be read: {error.strerror}") from error
    yield digest.hexdigest()[:DIGEST_DIGITS]


def _blank_record(key: str, captions: EncodedCaptions) -> Record:
    return Record(
        key=key,
        captions_key=captions.key,
        clips=[],
        unused=[],
        digests=[],
        tensors=[],
        notes=[],
        caption_notes=captions.notes,
        reason=None,
    )
