"""Draws clips from a job's prepared folders, which docs/data.md describes."""

import contextlib
import fcntl
import functools
import hashlib
import math
import random
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file

from dsv.errors import UsageError
from dsv.prepare import manifest, versions
from dsv.recipes import settings
from dsv.recipes.batch import Batch, Tensors
from dsv.recipes.family import Family
from dsv.recipes.placement import Mesh
from dsv.v1.checkpoint_pb2 import DataSummary
from dsv.v1.job_spec_pb2 import DatasetSpec, JobSpec

_WEIGHT_UNITS = 10**9


class PreparedFolder:
    """A prepared folder's version with `fingerprint` if that is there, or else its newest."""

    def __init__(self, path: Path, fingerprint: str = "") -> None:
        self.path = path
        file = path / versions.VERSIONS / f"{fingerprint}.json"
        file = file if file.is_file() else path / manifest.MANIFEST_NAME
        if (head := manifest.read_head(file)) is None:
            raise UsageError(f"data is {path}; allowed: a folder written by `dsv prepare`")
        self.manifest = head
        self.is_prompt_list = manifest.VIDEO_SHAPE in head.get("clip_tensors", [])
        self._listed: list[tuple[str, Any]] = []
        if "clips" in head:  # It is old or has been edited, so no index agrees with it.
            head["summary"] = manifest.summarise_clips(clips := head.pop("clips"))
            for split in ("train", "validation"):
                for clip in (clip for clip in clips if clip["split"] == split):
                    entry = clip["file"], len(clip.get("captions", [""]))
                    self._listed += [entry] * (clip.get("repeats", 1) if split == "train" else 1)
        self.summary = head["summary"]
        self.fingerprint: str = self.summary["fingerprint"]
        self.draws: int = self.summary["training_draws"]
        self._index = path / versions.VERSIONS / f"{self.fingerprint}.clips"
        # The lock keeps `dsv prepare --prune` from this version even if the folder is read-only.
        with contextlib.suppress(OSError):  # Some storage has no locks.
            lock = (file if self._listed else self._index).open("rb")
            weakref.finalize(self, lock.close)
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def entry(self, index: int) -> tuple[Path, int]:
        """A clip's file and its number of captions. Held-out clips follow the training draws."""
        if self._listed:
            name, captions = self._listed[index]
        else:
            with self._index.open("rb") as lines:
                lines.seek(index * len(lines.readline()))
                name, *_, captions = lines.readline().decode().split()
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UsageError(f"{self.path} lists the clip {name}, which lies outside it")
        return self.path / name, int(captions)


class JobData:
    """A job's datasets, mixed. Which clip comes next depends only on the seed and the count."""

    def __init__(self, spec: JobSpec, fingerprints: Mapping[str, str]) -> None:
        """`fingerprints` gives, by folder, the versions that a resumed run was reading."""
        self._spec = spec
        datasets = datasets_of(spec)
        self.folders = [
            PreparedFolder(Path(d.data), fingerprints.get(d.data, "")) for d in datasets
        ]
        weighted = any(dataset.HasField("weight") for dataset in datasets)
        self._weights = [
            round((dataset.weight or 1) * _WEIGHT_UNITS)
            if weighted
            else (dataset.repeats or 1) * folder.draws
            for dataset, folder in zip(datasets, self.folders, strict=True)
        ]
        self.held_out = [
            (folder, folder.draws + index)
            for folder in self.folders
            for index in range(folder.summary["validation_clips"])
        ]

    def summary(self) -> DataSummary:
        """What sampling needs to know of the data, even when the data is gone."""
        videos = [folder for folder in self.folders if folder.summary["example"]["shape"][1] > 1]
        folder = (videos or self.folders)[0]
        head, example = folder.manifest, folder.summary["example"]
        commit = head.get("model_commit")
        return DataSummary(
            model=f"{head['model']}@{commit}" if commit else head["model"],
            text_tokens=head["text_tokens"],
            stride=head["stride"],
            caption=example["caption"],
            file=str(folder.path / example["file"]),
            shape=example["shape"][1:],
            fps=example["fps"],
            fingerprint="+".join(folder.fingerprint for folder in self.folders),
            triggers=sorted(
                {folder.manifest.get("trigger") or "" for folder in self.folders} - {""}
            ),
        )

    def largest_shape(self) -> Sequence[int]:
        """The frames, rows and columns of the largest clip's latents."""
        buckets = [bucket for folder in self.folders for bucket in folder.summary["buckets"]]
        return tuple(max((bucket["shape"][1:] for bucket in buckets), key=math.prod))

    def empty_caption(self) -> Tensors:
        return read_tensors(self.folders[0].path / self.folders[0].manifest["empty_text"])

    def training_clip(self, number: int) -> Tensors:
        """A dataset goes through its clips in shuffled passes, and a clip through its captions."""
        dataset, drawn = self._whose_turn(number)
        folder = self.folders[dataset]
        epoch, place = divmod(drawn, folder.draws)
        index = int(_shuffled(self._spec.seed, dataset, epoch, folder.draws)[place])
        file, captions = folder.entry(index)
        return read_tensors(file, (index + epoch) % captions)

    def validation_clip(self, number: int, count: int) -> Tensors:
        """One of `count` clips that are spread evenly over the held-out ones."""
        folder, index = self.held_out[number % count * len(self.held_out) // count]
        return read_tensors(folder.entry(index)[0])

    def hold(self, run: Path, held: bool) -> list[Path]:
        """While a run holds its data, `dsv prepare --prune` spares the clips of its version.

        Returns the folders in which the hold could not be changed, such as read-only ones.
        """
        failed = []
        name = hashlib.sha256(bytes(run)).hexdigest()[:16]
        for folder in self.folders:
            file = folder.path / versions.HOLDS / f"{folder.fingerprint}-{name}"
            try:
                file.parent.mkdir(exist_ok=True)
                file.write_text(f"{run}\n") if held else file.unlink()
            except OSError:
                failed.append(folder.path)
        return failed

    def _whose_turn(self, number: int) -> tuple[int, int]:
        """The dataset of a draw, and how many draws that dataset has had before.

        Each dataset takes its share, evenly spaced, of the draws that the earlier ones have left.
        """
        remaining = sum(self._weights)
        for dataset, weight in enumerate(self._weights):
            taken = number * weight // remaining
            if (number + 1) * weight // remaining > taken:
                return dataset, taken
            number, remaining = number - taken, remaining - weight
        raise AssertionError("the last dataset takes every draw that is left")


class Loader:
    """Turns clips into this rank's batches."""

    def __init__(self, data: JobData, family: Family, mesh: Mesh) -> None:
        self._data, self._family, self._mesh = data, family, mesh
        self._empty_caption = data.empty_caption()
        self.validation_clips = min(len(data.held_out), family.spec.validation.max_clips)

    def steps(self, drawn: int) -> Iterator[list[Batch]]:
        """Yields each step's batches after `drawn` clips, and reads one step ahead."""
        size, mesh = self._family.spec.training.batch_size, self._mesh

        def read(first: int) -> dict[int, Tensors]:
            numbers = range(first + mesh.group, first + size, mesh.groups)
            return {number: self._data.training_clip(number) for number in numbers}

        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, drawn)
            while True:
                clips, drawn = ahead.result(), drawn + size
                ahead = reader.submit(read, drawn)
                yield [self._batch(clip, number, training=True) for number, clip in clips.items()]

    def validation(self) -> list[Batch]:
        """Every group gets as many batches as the others, so the last few may be repeats."""
        groups, count = self._mesh.groups, self.validation_clips
        numbers = range(self._mesh.group, math.ceil(count / groups) * groups, groups)
        return [
            self._batch(self._data.validation_clip(n, count), n, training=False) for n in numbers
        ]

    def _batch(self, clip: Tensors, number: int, training: bool) -> Batch:
        spec = self._family.spec
        chance = random.Random(repr((spec.seed, number) if training else number)).random
        from_image = chance() < spec.training.image_share
        dropped = training and chance() < spec.training.caption_dropout
        if (shape := clip.pop(manifest.VIDEO_SHAPE, None)) is not None:  # It is a prompt alone.
            _, frames, rows, columns = shape[0].tolist()
            clip |= self._family.blank_clip((frames, rows, columns), clip["fps"].item())
            from_image = False
        clip = on_device(clip | self._empty_caption if dropped else clip, spec)
        latents = self._family.latents(clip)
        return Batch(
            latents=latents,
            inputs={name: tensor for name, tensor in clip.items() if name not in latents},
            empty_caption=on_device(self._empty_caption, spec),
            fps=self._family.data.fps,
            from_image=from_image,
            caption_dropped=dropped,
            number=number,
        )


def datasets_of(spec: JobSpec) -> Sequence[DatasetSpec]:
    return spec.datasets or [DatasetSpec(data=spec.data)]


def read_tensors(file: Path, caption: int = 0) -> Tensors:
    """A prepared file's tensors, with a batch dimension. Caption n's are stored as NAME.n."""
    try:
        stored = load_file(file)
    except SafetensorError as error:
        raise UsageError(f"{file} is damaged; run `dsv prepare` again: {error}") from error
    stored.pop("thumbnail", None)
    tensors = {name: t for name, t in stored.items() if not re.search(r"\.\d+$", name)}
    return {name: stored.get(f"{name}.{caption}", t)[None] for name, t in tensors.items()}


def on_device(tensors: Tensors, spec: JobSpec) -> Tensors:
    device, dtype = settings.device_type(spec), settings.master_dtype(spec)
    return {
        name: tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
        for name, tensor in tensors.items()
    }


@functools.lru_cache(maxsize=64)
def _shuffled(seed: int, dataset: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, dataset, epoch]).permutation(count)
