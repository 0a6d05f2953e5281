"""Works out what a run has to prepare, and prepares it in parallel."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from dsv.datasets.dataset import Source
from dsv.datasets.source_list import with_trigger
from dsv.encoders.encoder import Encoder
from dsv.errors import UnusableSourceError
from dsv.prepare.encoding import SourceEncoder, key_of
from dsv.prepare.folder import PreparedFolder
from dsv.prepare.journal import Record
from dsv.prepare.options import ClipOptions
from dsv.spool import DiskList, DiskMap

_LOGGED_PROGRESS_SECONDS = 30
# Each batch's captions are encoded before its videos, so that the text encoder and the VAE need not
# be on the GPU together.
_BATCH_SOURCES = 256
_BATCH_CAPTION_BYTES = 256 << 20

_Task = Callable[[], Record]


class Planned(NamedTuple):
    source: Source
    captions: list[str]  # With the trigger word added. There is at least one.
    keys: list[str]  # A cache key for each size and length; empty if the source is unreadable.
    is_done: bool


class Preparation:
    """Plans and encodes the sources. It uses threads, as decoding and encoding release the GIL."""

    def __init__(
        self,
        encoder: Encoder,
        variants: Sequence[ClipOptions],
        folder: PreparedFolder,
        *,
        only_mends: bool = False,
    ) -> None:
        self.variants = variants
        self.folder = folder
        self.encoder = SourceEncoder(encoder, variants, folder)
        self.planned: DiskList[Planned] = DiskList()
        self.failures: DiskMap[str] = DiskMap()  # Transient errors, by index in `planned`.
        self.changed = 0  # The number of sources that are new or have changed.
        self.pending = 0  # The number of sources to encode, which includes damaged ones.
        self._only_mends = only_mends

    def plan(self, sources: Iterator[Source], trigger: str) -> None:
        """Finds the sources to encode, from their sizes, modification times and tensor files."""
        for place, source in enumerate(sources):
            captions = [with_trigger(caption, trigger) for caption in source.captions or [""]]
            try:
                keys = self.encoder.keys(source)
            except UnusableSourceError as error:
                self.failures[str(place)] = str(error)
                keys = []
            is_done = all([_is_current(self.folder.find(key), captions) for key in keys])
            is_changed = not all(
                _is_current(self.folder.journal.get(key), captions) for key in keys
            )
            if self._only_mends and is_changed:
                is_done = True
            self.changed += is_changed
            self.pending += not is_done
            self.planned.append(Planned(source, captions, keys, is_done))

    def records(self) -> Iterator[Record]:
        """What the journal has for the planned sources."""
        keys = (key for planned in self.planned for key in planned.keys)
        return filter(None, map(self.folder.journal.get, keys))

    def run(self, jobs: int) -> None:
        pause = 0.2 if sys.stderr.isatty() else _LOGGED_PROGRESS_SECONDS
        progress = tqdm(
            desc="Preparing", total=self.pending, unit="file", delay=pause, mininterval=pause
        )
        with progress:
            pool = ThreadPoolExecutor(jobs)
            try:
                for batch in self._batches():
                    running = {pool.submit(task): (place, last) for place, last, task in batch}
                    for future in as_completed(running):
                        place, is_last_of_source = running.pop(future)
                        self._keep(place, future)
                        progress.update(is_last_of_source)
            finally:
                self.encoder.stopping.set()
                pool.shutdown(cancel_futures=True)

    def _keep(self, place: int, future: Future[Record]) -> None:
        try:
            self.folder.keep(future.result())
        except UnusableSourceError as error:
            self.failures[str(place)] = str(error)

    def _batches(self) -> Iterator[list[tuple[int, bool, _Task]]]:
        batch: list[tuple[int, bool, _Task]] = []
        sources = caption_bytes = 0
        for place, planned in enumerate(self.planned):
            if planned.is_done:
                continue
            if sources == 0:
                self.encoder.empty_caption()
            try:
                captions = self.encoder.encode_captions(planned.captions)
            except UnusableSourceError as error:
                self.failures[str(place)] = str(error)
                continue
            tasks: list[_Task] = []
            for key, options in zip(planned.keys, self.variants, strict=True):
                earlier = self.folder.find(key)
                if _is_current(earlier, planned.captions):
                    continue
                if earlier and self.encoder.can_recaption:
                    tasks.append(partial(self.encoder.recaption, earlier, captions))
                else:
                    tasks.append(
                        partial(self.encoder.encode, key, planned.source, options, captions)
                    )
            batch += [(place, task is tasks[-1], task) for task in tasks]
            sources += 1
            caption_bytes += sum(tensor.nbytes for tensor in captions.tensors.values())
            if sources == _BATCH_SOURCES or caption_bytes > _BATCH_CAPTION_BYTES:
                yield batch
                batch, sources, caption_bytes = [], 0, 0
        yield batch


def _is_current(record: Record | None, captions: list[str]) -> bool:
    return record is not None and (
        not record["clips"] or record["captions_key"] == key_of(captions)
    )
