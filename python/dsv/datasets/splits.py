"""Infers the split (train, validation or test) from a folder's or a table's name."""

import re
from collections.abc import Iterable

from dsv.datasets.dataset import Split
from dsv.datasets.file_tree import fold

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(
        ("validation", "valid", "val", "eval", "evaluation", "dev", "holdout", "heldout"),
        "validation",
    ),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")


def _split_called(word: str) -> Split | None:
    return _SPLITS.get(fold(word).strip())


def split_labelled(label: str) -> Split | None:
    """Reads a label such as `Held-out` or `val_seen`. An ambiguous `test-dev` gives None."""
    words = re.findall(r"[^\W\d_]+", fold(label))
    named = {_SPLITS[word] for word in words if word in _SPLITS}
    if len(named) == 1 and words[0] in _SPLITS:
        return named.pop()
    return _SPLITS.get("".join(words).removesuffix("set"))


def split_in(name: str) -> Split | None:
    """The split that any word of the name stands for."""
    match = _WORD.search(fold(name))
    return _SPLITS[match[0]] if match else None


def family(name: str) -> str:
    """Strips split names and numbers, so that train-00001 and val-00000 give the same result."""
    return re.sub(r"[\d\W_]+", "", _WORD.sub("", fold(name)))


def splits_among(names: Iterable[str]) -> dict[str, Split]:
    """Finds splits among sibling names. `test_drive` counts only if `train_drive` also exists."""
    named = {name: split for name in names if (split := split_in(name))}
    trained = {family(name) for name, split in named.items() if split == "train"}
    others = {family(name) for name, split in named.items() if split != "train"}
    return {
        name: split
        for name, split in named.items()
        if _split_called(name) or family(name) in trained & others
    }
