"""Prepares a dataset's sources in parallel, and gathers them into a manifest."""

import hashlib
import json
import sys
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from typing import NamedTuple

from tqdm import tqdm

from dsv.datasets.dataset import Dataset, Note, Skipped, Source
from dsv.encoders.encoder import Encoder
from dsv.errors import UnusableSourceError
from dsv.files import write_tensors
from dsv.media import Frame
from dsv.media.read import read_frames
from dsv.prepare.cutting import Cutter
from dsv.prepare.folder import KEY_DIGITS, PreparedFolder, Record, tensor_file
from dsv.prepare.manifest import FORMAT, FORMAT_VERSION, Clip, Manifest
from dsv.prepare.options import ClipOptions
from dsv.prepare.split import SplitBy, split_clips

_LOGGED_PROGRESS_SECONDS = 30


class Outcome(NamedTuple):
    manifest: Manifest
    reused_sources: int


class Preparation:
    """One run. Threads suffice, as decoding and encoding release the interpreter's lock."""

    def __init__(self, encoder: Encoder, options: ClipOptions, folder: PreparedFolder) -> None:
        self._encoder = encoder
        self._options = options
        self._folder = folder
        self._stopping = threading.Event()

    def run(self, dataset: Dataset, validation: float, split_by: SplitBy, jobs: int) -> Outcome:
        """Publishes the manifest that it returns, unless that has no clips."""
        records: dict[Source, Record] = {}
        reasons: dict[Source, str] = {}
        reused = 0
        with closing(self._prepare_all(dataset.sources, jobs)) as finished:
            for source, future in finished:
                try:
                    record = records[source] = future.result()
                except UnusableSourceError as error:
                    reasons[source] = str(error)
                    continue
                if record is self._folder.find(record["key"]):
                    reused += 1
                else:
                    self._folder.remember(record)

        manifest = self._empty_manifest(dataset, validation, split_by)
        clips = []
        for source in dataset.sources:
            if source in reasons:
                manifest["skipped"].append(Skipped(source=source.name, reason=reasons[source]))
                continue
            clips += [clip.copy() for clip in records[source]["clips"]]
            manifest["missing_captions"] += not source.caption
            if note := records[source]["note"]:
                manifest["notes"].append(Note(source=source.name, note=note))
        manifest["clips"] = split_clips(clips, validation, split_by)

        if manifest["clips"]:
            empty_text = self._folder.path / manifest["empty_text"]
            if reused < len(records) or not empty_text.exists():
                write_tensors(empty_text, {"text": self._encoder.encode_text("")})
            self._folder.publish(manifest, list(records.values()))
        return Outcome(manifest, reused)

    def _prepare_all(
        self, sources: list[Source], jobs: int
    ) -> Generator[tuple[Source, Future[Record]], None, None]:
        """Yields sources as they finish, with only a few in hand at a time."""
        waiting = iter(sources)
        running: dict[Future[Record], Source] = {}
        pause = 0.2 if sys.stderr.isatty() else _LOGGED_PROGRESS_SECONDS
        progress = tqdm(
            desc="Preparing", total=len(sources), unit="file", delay=pause, mininterval=pause
        )
        with progress, ThreadPoolExecutor(jobs) as pool:
            try:
                while True:
                    for source in islice(waiting, 2 * jobs - len(running)):
                        running[pool.submit(self._prepare, source)] = source
                    if not running:
                        return
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        yield running.pop(future), future
                        progress.update()
            finally:
                self._stopping.set()

    def _prepare(self, source: Source) -> Record:
        try:
            status = source.path.stat()
        except OSError as error:
            raise UnusableSourceError(f"cannot be read: {error.strerror}") from error
        key = self._key(
            asdict(self._options), source.name, source.caption, status.st_size, status.st_mtime_ns
        )
        if record := self._folder.find(key):
            return record

        cutter = Cutter(self._options, self._encoder.space)
        clips: list[Clip] = []
        text = None
        for cut in cutter.cut(self._frames(source)):
            if text is None:
                text = self._encoder.encode_text(source.caption)
            video = self._encoder.encode_video(cut.pixels)
            file = tensor_file(key, len(clips))
            clip = Clip(
                source=source.name,
                caption=source.caption,
                file=file,
                bytes=write_tensors(self._folder.path / file, {"video": video, "text": text}),
                shape=list(video.shape),
                fps=cut.fps,
                source_frames=list(cut.source_frames),
                split="train",
            )
            clips.append(clip)
        return Record(format_version=FORMAT_VERSION, key=key, clips=clips, note=cutter.note)

    def _frames(self, source: Source) -> Iterator[Frame]:
        with closing(read_frames(source.path)) as frames:
            for frame in frames:
                if self._stopping.is_set():
                    raise CancelledError
                yield frame

    def _key(self, *inputs: object) -> str:
        described = json.dumps([self._encoder.space.fingerprint, *inputs])
        return hashlib.sha256(described.encode()).hexdigest()[:KEY_DIGITS]

    def _empty_manifest(self, dataset: Dataset, validation: float, split_by: SplitBy) -> Manifest:
        space = self._encoder.space
        return Manifest(
            format=FORMAT,
            format_version=FORMAT_VERSION,
            space=space.name,
            model=space.model,
            channels=space.channels,
            stride=list(space.stride),
            text_dim=space.text_dim,
            text_tokens=space.text_tokens,
            empty_text=tensor_file(self._key(), 0),
            layout=dataset.layout,
            options=asdict(self._options) | {"validation": validation, "split_by": split_by},
            missing_captions=0,
            clips=[],
            skipped=list(dataset.skipped),
            notes=list(dataset.notes),
        )
