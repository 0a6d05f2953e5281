"""Groups the skipped files and the warnings of `dsv prepare` by kind, with the worst first."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dsv.datasets.dataset import Dataset

_EXAMPLES = 3


class Kind(NamedTuple):
    title: str
    advice: str = ""


# The kinds are in order of severity: those that lose data or harm training come first.
KINDS = {
    "unusable": Kind("Skipped, as unusable"),
    "encoding": Kind("Text in a guessed encoding"),
    "table": Kind("Not read as you may expect"),
    "damaged": Kind("Damaged frames"),
    "mask": Kind("Empty masks"),
    "sound": Kind("Sound that is partly missing", "those parts get no audio loss"),
    "silent": Kind("No sound", "only their picture is learnt"),
    "caption": Kind("Captions cut short"),
    "bars": Kind("Black bars", "--crop-bars removes them"),
    "cut": Kind("Scene cuts", "--split-scenes ends clips at them"),
    "repeats": Kind("Repeated frames", "a lower --fps drops them"),
    "filled": Kind("Slower than the model's frame rate", "their motion will look jerky"),
    "still": Kind("No motion"),
    "small": Kind("Enlarged", "--skip-small leaves them out"),
    "slow": Kind("Slower than --fps", "their motion will look sped up"),
    "unlisted": Kind("Skipped, as not part of the training set"),
    "split": Kind("Splits"),
    "pause": Kind("Pauses"),
    "leftover": Kind("Frames left over", "a lower --frames or --clip-stride uses more"),
    "short": Kind("Short clips"),
}
_ON_PURPOSE = (
    *("not listed in", "not among", "listed again", "is in the test split", "is to be repeated"),
    *("is the mask", "is a mask", "is the control", "is a control"),
)


class Finding(NamedTuple):
    kind: str
    source: str
    text: str


class Group(NamedTuple):
    kind: str
    size: int
    examples: list[Finding]


def findings(dataset: Dataset) -> Iterator[Finding]:
    for skipped in dataset.skipped:
        reason = skipped["reason"]
        kind = "unlisted" if reason.startswith(_ON_PURPOSE) else "unusable"
        yield Finding(kind, skipped["source"], reason)
    for note in dataset.notes:
        yield Finding(note["kind"], note["source"], note["note"])


def group_findings(dataset: Dataset, examples: int = _EXAMPLES) -> list[Group]:
    """Groups the findings by kind. Each group's examples have different texts where possible."""
    sizes: Counter[str] = Counter()
    unlike: dict[str, list[Finding]] = defaultdict(list)
    alike: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings(dataset):
        sizes[finding.kind] += 1
        is_new = all(finding.text != shown.text for shown in unlike[finding.kind])
        chosen = (unlike if is_new else alike)[finding.kind]
        if len(chosen) < examples:
            chosen.append(finding)
    return [
        Group(kind, sizes[kind], (unlike[kind] + alike[kind])[:examples])
        for kind in KINDS
        if sizes[kind]
    ]
