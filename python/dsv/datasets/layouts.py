"""Reads a dataset in any layout that docs/data.md lists."""

import os
from pathlib import Path

from dsv.datasets.dataset import PROMPT_LIST, Dataset, Hints
from dsv.datasets.dataset_files import DatasetFile, Subset, read_dataset_file
from dsv.datasets.file_tree import FileTree
from dsv.datasets.prompt_lists import add_prompts, is_prompt_list
from dsv.datasets.source_list import SourceList
from dsv.datasets.subsets import Reading, SubsetReader
from dsv.datasets.text_files import TextReader
from dsv.errors import UsageError
from dsv.spool import DiskSet


def read_dataset(source: Path, hints: Hints) -> Dataset:
    """Reads a folder, an index, a dataset file, a shard, one video or a list of prompts.

    Raises UsageError if it is unclear which captions belong to which files.
    """
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise UsageError(f"{source} does not exist")
    if hints.videos and not hints.videos.is_dir():
        raise UsageError(f"--videos is {hints.videos}, which is not a folder")

    tree = FileTree(source if source.is_dir() else source.parent)
    dataset = Dataset("sidecars")
    guessed = DiskSet()

    def note_guess(path: Path, guess: str) -> None:
        if str(path) not in guessed:
            guessed[str(path)] = None
            dataset.note(tree.name(path), "encoding", guess)

    text = TextReader(hints.encoding, note_guess)
    reading = Reading(tree, text, hints, dataset, SourceList(dataset, hints), DiskSet())
    if hints.prompts_only:
        add_prompts(source, reading)
    elif dataset_file := _find_dataset_file(source, reading):
        _read_subsets(dataset_file, reading)
        if source.is_dir():
            _skip_the_rest(dataset_file, reading)
    else:
        try:
            SubsetReader(Subset(source), reading).read()
        except UsageError:
            if not is_prompt_list(source, reading):
                raise
            add_prompts(source, reading)
    reading.sources.finish()

    if not dataset.sources and not dataset.skipped:
        prepared = (source / "manifest.json").is_file()
        wanted = "prompts" if dataset.layout == PROMPT_LIST else "videos or images"
        raise UsageError(f"{source} holds no {wanted}" + ("; it is prepared already" * prepared))
    return dataset


def _find_dataset_file(source: Path, reading: Reading) -> DatasetFile | None:
    if not source.is_dir():
        found = read_dataset_file(source, reading.text)
        if found is None and source.suffix.lower() in (".toml", ".yaml", ".yml"):
            raise UsageError(
                f"{source} names no dataset's folder under a key that DSV knows, such as "
                "video_directory or folder_path; give the folder itself instead"
            )
        return found
    if reading.hints.sidecars:
        return None
    try:
        paths = reading.tree.unpaired_files(source)
        files = [file for path in paths if (file := read_dataset_file(path, reading.text))]
    except UsageError as error:
        raise UsageError(f"{error} (--sidecars ignores dataset files)") from error
    if len(files) > 1:
        names = " and ".join(file.path.name for file in files[:3])
        raise UsageError(f"{names} each list datasets; give one of them in place of the folder")
    return files[0] if files else None


def _read_subsets(file: DatasetFile, reading: Reading) -> None:
    for subset in file.subsets:
        SubsetReader(subset, reading).read()
    reading.dataset.layout = reading.tree.name(file.path)
    if file.unused_keys:
        reading.dataset.note(
            reading.dataset.layout,
            "table",
            f"not applied: {', '.join(file.unused_keys)}; "
            "sizes, lengths and rates come from --size, --frames and --fps",
        )


def _skip_the_rest(file: DatasetFile, reading: Reading) -> None:
    tree = reading.tree
    for folder in tree.folders:
        for path in tree.files(folder, media=True):
            if str(path) not in reading.seen and str(folder) not in reading.seen:
                reading.dataset.skip(tree.name(path), f"not listed by {file.path.name}")
