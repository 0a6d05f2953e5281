"""Makes the tensor files of one source, at one size and length."""

import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import PIL
import safetensors.numpy
from numpy.typing import NDArray

from dsv import media
from dsv.datasets.dataset import Source
from dsv.encoders.encoder import Encoder, Tensors
from dsv.errors import UnreachableSourceError, UnusableSourceError
from dsv.media import Frame, View
from dsv.media.read import read_frames
from dsv.media.storage import Media
from dsv.prepare import thumbnails
from dsv.prepare.cutting import Cutter
from dsv.prepare.folder import PreparedFolder
from dsv.prepare.journal import Record, StoredClip
from dsv.prepare.manifest import DIGEST_DIGITS
from dsv.prepare.masks import MaskReader, to_cells
from dsv.prepare.options import ClipOptions

_MASK = "mask"
_CUTTING_MODULES = ("buckets", "cutting", "masks", "motion")


class EncodedCaptions(NamedTuple):
    key: str
    tensors: Tensors  # Those of caption n after the first have ".n" added to their names.
    notes: list[tuple[str, str]]


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:DIGEST_DIGITS]


@cache
def decoding_version() -> str:
    """Changes with the code that turns files into pixels, so that a fix reaches earlier clips."""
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
        self.stopping = threading.Event()

    def keys(self, source: Source) -> list[str]:
        """For each variant. Raises UnreachableSourceError."""
        try:
            stamps = source.media.stamp(), source.mask and source.mask.stamp()
        except OSError as error:
            raise UnreachableSourceError(f"cannot be read: {error.strerror}") from error
        own = source.name, stamps, source.segment, source.crop
        return [key_of(variant, own) for variant in self.variant_keys]

    def encode_captions(self, captions: Sequence[str]) -> EncodedCaptions:
        tensors = {
            f"{name}.{number}" if number else name: tensor
            for number, caption in enumerate(captions)
            for name, tensor in self._encoder.encode_caption(caption).items()
        }
        longest = max(map(self._encoder.count_tokens, captions))
        limit = self._encoder.space.text_tokens
        note = f"its caption has {longest} tokens, and the model reads only the first {limit}"
        return EncodedCaptions(key_of(captions), tensors, [("caption", note)] * (longest > limit))

    def empty_caption(self) -> Record:
        """Its one clip has no video, and its `tensors` are those of a caption."""
        key = key_of(self._encoder.space.fingerprint)
        if (record := self._folder.find(key)) is None:
            captions = self.encode_captions([""])
            record = _blank_record(key, captions)
            file, size = self._folder.store(captions.tensors, 0)
            record["clips"] = [StoredClip(file=file, bytes=size, shape=[], fps=0, source_frames=[])]
            record["tensors"] = sorted(captions.tensors)
            self._folder.journal.add(record)
        return record

    def encode(
        self, key: str, source: Source, options: ClipOptions, captions: EncodedCaptions
    ) -> Record:
        """Raises UnreachableSourceError. Any other fault of the source is the record's reason."""
        record = _blank_record(key, captions)
        try:
            self._fill(record, source, options, captions.tensors)
        except MemoryError:
            raise UnreachableSourceError("there is not enough memory for it") from None
        except UnreachableSourceError:
            raise
        except UnusableSourceError as error:
            record = _blank_record(key, captions)
            record["reason"] = str(error)
        return record

    def recaption(self, earlier: Record, captions: EncodedCaptions) -> Record:
        """The same clips under other captions, with nothing decoded again."""
        record = earlier.copy()
        record.update({"captions_key": captions.key, "caption_notes": captions.notes, "clips": []})
        kept = (*earlier["tensors"], _MASK, thumbnails.TENSOR_NAME)
        for index, clip in enumerate(earlier["clips"]):
            try:
                stored = safetensors.numpy.load((self._folder.path / clip["file"]).read_bytes())
            except safetensors.SafetensorError as error:
                raise UnreachableSourceError(f"{clip['file']} is damaged; delete it") from error
            tensors = {name: stored[name] for name in kept if name in stored}
            file, size = self._folder.store(tensors | captions.tensors, index)
            record["clips"].append(clip | {"file": file, "bytes": size})
        return record

    def _fill(self, record: Record, source: Source, options: ClipOptions, text: Tensors) -> None:
        view = View(source.segment, source.crop)
        view = view._replace(folder_fps=options.fps) if options.fps else view
        cutter = Cutter(options, self._encoder.space)
        any_weight = False
        with ExitStack() as stack:
            mask_view = view._replace(segment=None, background="black")
            masks = MaskReader(self._frames(source.mask, mask_view, stack)) if source.mask else None
            for index, cut in enumerate(cutter.cut(self._frames(source.media, view, stack))):
                tensors: dict[str, NDArray[Any]] = {**self._encoder.encode_clip(cut.pixels)}
                record["tensors"] = sorted(tensors)
                shape = tensors["video"].shape
                weights = masks.weights(cut, cutter.source_size) if masks else None
                if weights is not None:
                    tensors[_MASK] = to_cells(weights, shape)
                    any_weight |= bool(weights.any())
                tensors[thumbnails.TENSOR_NAME] = thumbnails.make_thumbnail(cut.pixels, weights)
                file, size = self._folder.store(tensors | text, index)
                span = [cut.numbers[0], cut.numbers[-1] + 1]
                record["clips"].append(
                    StoredClip(
                        file=file, bytes=size, shape=list(shape), fps=cut.fps, source_frames=span
                    )
                )
        record["notes"] = list(cutter.notes())
        if masks and not any_weight:
            record["notes"].append(("mask", "its mask is all black, so nothing is learnt from it"))

    def _frames(self, stored: Media, view: View, stack: ExitStack) -> Iterator[Frame]:
        for frame in stack.enter_context(closing(read_frames(stored, view))):
            if self.stopping.is_set():
                raise CancelledError
            yield frame


def _blank_record(key: str, captions: EncodedCaptions) -> Record:
    return Record(
        key=key,
        captions_key=captions.key,
        clips=[],
        tensors=[],
        notes=[],
        caption_notes=captions.notes,
        reason=None,
    )
