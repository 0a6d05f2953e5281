"""Reads "dataset files": other trainers' configuration files, which list their data folders."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from dsv.datasets.cells import CellError
from dsv.datasets.dataset import Split
from dsv.datasets.file_tree import fold
from dsv.datasets.tables import read_repeats
from dsv.datasets.text_files import TextReader
from dsv.errors import UsageError
from dsv.media import IMAGE_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES

Keys = Mapping[str, Any]

_SUFFIXES = (".toml", ".yaml", ".yml", ".json")
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 8
_MAX_SECTIONS = 10_000
_MAX_YAML_VALUES = 200_000  # YAML aliases can expand a small file into a huge tree.
# The TOML parser's memory use is quadratic in the number of parts of a dotted key.
_MAX_KEY_PARTS = 16
_LONG_TOML_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+)"""
    f"{{{_MAX_KEY_PARTS}}}",
    re.MULTILINE,
)


class _Dialect(NamedTuple):
    recursive: bool = False
    suffixes: frozenset[str] = MEDIA_SUFFIXES


# The keys that name a folder or table in other trainers, and how each trainer searches it.
_PLACES = {
    "video_directory": _Dialect(suffixes=VIDEO_SUFFIXES | {".gif"}),  # musubi-tuner
    "image_directory": _Dialect(suffixes=IMAGE_SUFFIXES),
    "video_jsonl_file": _Dialect(),
    "image_jsonl_file": _Dialect(),
    "image_dir": _Dialect(),  # kohya's sd-scripts
    "folder_path": _Dialect(recursive=True),  # ai-toolkit
    "data_root": _Dialect(recursive=True),  # finetrainers
    "dataset_file": _Dialect(),
    "instance_data_dir": _Dialect(recursive=True),  # SimpleTuner
}
_PLACE_NAMES = re.compile(
    "|".join([*_PLACES, "directory", "include_subdirectories"]), re.IGNORECASE
)
_TRIGGER_KEYS = ("caption_prefix", "trigger_word", "id_token")
_FALLBACK_CAPTION_KEYS = ("class_tokens", "default_caption", "instance_prompt")
# These keys say how to cut and augment clips. DSV ignores them and uses its own options.
_UNUSED_KEYS = (
    *("resolution", "resolutions", "video_resolution_buckets", "image_resolution_buckets"),
    *("target_frames", "frame_buckets", "num_frames", "frame_extraction", "max_frames"),
    *("source_fps", "fps", "caption_suffix", "shuffle_caption", "flip_aug", "probability"),
    *("control_directory", "control_path", "is_reg", "alpha_mask"),
)
_SYNTAX_ADVICE = {
    "\\": "write \\ in a path as /",
    "\u00a0": "replace its non-breaking spaces with plain ones",
    "\u201c": "replace its curly quotation marks with straight ones",
    "```": "remove the ``` lines",
}


class Subset(NamedTuple):
    """A folder or a table, and how to read it."""

    path: Path
    recursive: bool = True
    suffixes: frozenset[str] = MEDIA_SUFFIXES
    caption_suffix: str | None = None
    fallback_caption: str = ""
    trigger: str = ""
    masks: Path | None = None  # A folder.
    repeats: int = 1
    split: Split | None = None


class DatasetFile(NamedTuple):
    path: Path
    subsets: list[Subset]
    unused_keys: list[str]


def read_dataset_file(path: Path, text: TextReader) -> DatasetFile | None:
    """Returns None if `path` is no dataset file, and raises UsageError if it is a broken one."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES or not os.path.isfile(path) or path.stat().st_size > _MAX_BYTES:
        return None
    try:
        content = text.read(path)
        document = _parse(path, content) if _PLACE_NAMES.search(content) else None
    except UsageError:
        if suffix == ".json":  # It is probably a table, whose reader reports the error.
            return None
        raise
    found = list(_sections(document, "", {}, iter(range(_MAX_SECTIONS))))
    if not any(place for place, _ in found):
        return None
    if any(_is_enabled(keys) for place, keys in found if not place):
        raise UsageError(f"{path} lists a dataset without saying where it is")
    subsets = [_subset(path, place, keys) for place, keys in found if _is_enabled(keys)]
    if not subsets:
        raise UsageError(f"{path} has no dataset that is enabled")
    unused = [key for key in _UNUSED_KEYS if any(keys.get(key) for _, keys in found)]
    return DatasetFile(path, subsets, unused)


def _parse(path: Path, content: str) -> object:
    import tomllib

    import yaml

    suffix = path.suffix.lower()
    parse = {".toml": tomllib.loads, ".json": json.loads}.get(suffix, yaml.safe_load)
    if suffix == ".toml" and _LONG_TOML_KEY.search(content):
        raise UsageError(f"{path} has a dotted key of too many parts; allowed: {_MAX_KEY_PARTS}")
    try:
        if parse is yaml.safe_load:
            _check_expanded_size(path, yaml.compose(content, yaml.SafeLoader))
        return parse(content)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        advice = "".join(f"; {text}" for cause, text in _SYNTAX_ADVICE.items() if cause in content)
        message = " ".join(str(error).split())
        raise UsageError(f"{path} is not valid {suffix[1:].upper()}: {message}{advice}") from error


def _check_expanded_size(path: Path, root: object) -> None:
    """Raises UsageError if expanding the YAML aliases would give too many values."""
    waiting, count = [root], 0
    while waiting:
        node = waiting.pop()
        inner = getattr(node, "value", node)
        if isinstance(inner, list | tuple):
            waiting += inner
            if (count := count + len(inner)) > _MAX_YAML_VALUES:
                raise UsageError(
                    f"{path} is too large once its aliases are expanded; "
                    f"allowed: {_MAX_YAML_VALUES:,} values"
                )


def _sections(
    node: object, name: str, inherited: Keys, budget: Iterator[int], depth: int = 0
) -> Iterator[tuple[str, Keys]]:
    """Yields each mapping that names a folder or a table.

    Each result is the key that holds the path, and the mapping's settings, including inherited
    ones. The key is empty for a listed dataset that has no path.
    """
    if depth > _MAX_DEPTH or not isinstance(node, dict | list) or next(budget, None) is None:
        return
    if isinstance(node, list):
        for item in node:
            yield from _sections(item, name, inherited, budget, depth + 1)
        return
    own = {fold(str(key)): value for key, value in node.items()}
    general = own.get("general")
    if isinstance(general, dict):
        inherited = {**inherited, **{fold(str(key)): value for key, value in general.items()}}
    keys = {**inherited, **own}
    places = [key for key in _PLACES if isinstance(own.get(key), str) and own[key].strip()]
    # diffusion-pipe's [[directory]] and OneTrainer's concepts use the generic key "path".
    if isinstance(own.get("path"), str) and (
        name == "directory" or "include_subdirectories" in own
    ):
        places.append("path")
    if places or (name in ("datasets", "subsets", "directory") and "subsets" not in own):
        yield next(iter(places), ""), keys
        return
    for key, value in own.items():
        yield from _sections(value, key, keys, budget, depth + 1)


def _is_enabled(keys: Keys) -> bool:
    # SimpleTuner lists its caches and control images as datasets too.
    kind = keys.get("dataset_type") if "instance_data_dir" in keys else None
    is_media = kind in (None, "image", "video", "eval")
    return is_media and keys.get("enabled", True) and not keys.get("disabled")


def _subset(file: Path, place: str, keys: Keys) -> Subset:
    def first(*names: str) -> Any:  # noqa: ANN401 (whatever the file holds)
        return next((keys[name] for name in names if keys.get(name) not in (None, "")), None)

    dialect = _PLACES.get(place, _Dialect(bool(keys.get("include_subdirectories"))))
    written = first("num_repeats", "repeats", "balancing")
    try:
        repeats = 1 if written is None else read_repeats(written)
    except CellError as error:
        raise UsageError(f"{file}: the {error}") from None
    # SimpleTuner counts only the extra uses, so its 0 means that a file is used once.
    repeats += place == "instance_data_dir" and written is not None
    suffix, masks = first("caption_extension", "caption_ext"), first("mask_path")
    is_validation = keys.get("dataset_type") == "eval" or keys.get("type") == "VALIDATION"
    return Subset(
        path=_locate(file, place, keys[place]),
        recursive=dialect.recursive,
        suffixes=dialect.suffixes,
        caption_suffix=f".{str(suffix).strip().lstrip('.')}" if suffix else None,
        fallback_caption=str(first(*_FALLBACK_CAPTION_KEYS) or ""),
        trigger=str(first(*_TRIGGER_KEYS) or "").strip(),
        masks=_locate(file, "mask_path", str(masks)) if masks else None,
        repeats=repeats,
        split="validation" if is_validation else None,
    )


def _locate(file: Path, key: str, written: str) -> Path:
    """Finds a path. It may be another machine's, so its last parts are tried beside `file`."""
    slashed = os.path.expanduser(written.strip().replace("\\", "/"))
    parts = PurePosixPath(slashed).parts
    exact = [file.parent / slashed, Path(slashed)]
    endings = (_in_any_case(file.parent, parts[start:]) for start in range(len(parts)))
    itself = [file.parent] if parts and fold(parts[-1]) == fold(file.parent.name) else []
    if found := next(filter(os.path.exists, chain(exact, endings, itself)), None):
        return Path(os.path.abspath(found))
    raise UsageError(f"{file}: {key} is {written!r}, which does not exist")


def _in_any_case(folder: Path, parts: Sequence[str]) -> Path:
    for part in parts:
        is_missing = os.path.isdir(folder) and not os.path.exists(folder / part)
        names = os.listdir(folder) if is_missing else []
        folder /= next((name for name in names if fold(name) == fold(part)), part)
    return folder
