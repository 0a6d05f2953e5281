"""Reads a list of prompts that has no videos: a text file with one prompt a line, or a table."""

import hashlib
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from dsv.datasets.dataset import PROMPT_LIST, Source
from dsv.datasets.file_tree import fold
from dsv.datasets.indexes import FILE_LISTS, MERGE_LIST, TABLE_SUFFIXES, open_tables
from dsv.datasets.subsets import Reading
from dsv.datasets.tables import Row, Table, file_columns, likeness_to_header, read_entries
from dsv.media import MEDIA_SUFFIXES

_ROWS_TRIED = 50
_FILE_NAME = re.compile(rf"({'|'.join(map(re.escape, MEDIA_SUFFIXES))})\b", re.IGNORECASE)


def is_prompt_list(path: Path, reading: Reading) -> bool:
    """Tells a list of prompts from a faulty list of files, whose error the user should see."""
    hints = reading.hints
    if hints.video_column or hints.videos or fold(path.name) in (*FILE_LISTS, MERGE_LIST):
        return False
    if path.is_dir() or path.suffix.lower() not in {".txt", *TABLE_SUFFIXES}:
        return False
    table = _open(path, reading)[0]
    names_file = [bool(_FILE_NAME.search(str(r.cells))) for r in islice(table.rows(), _ROWS_TRIED)]
    return not file_columns(table.names, hints) and 2 * sum(names_file) < max(len(names_file), 1)


def add_prompts(path: Path, reading: Reading) -> None:
    reading.dataset.layout = PROMPT_LIST
    hints = replace(reading.hints, prompts_only=True, whole_files=True)
    for entry in (entry for table in _open(path, reading) for entry in read_entries(table, hints)):
        if entry.fault:
            reading.dataset.skip(entry.file, entry.fault)
        captions = tuple(entry.captions or ())
        row = Source(entry.file, None, captions, repeats=entry.repeats, split=entry.split)
        for prompt in reading.sources.tidy(row):
            # Naming a prompt by its text keeps its encoding and its split when the list is edited.
            name = f"{prompt[:40]} #{hashlib.sha256(prompt.encode()).hexdigest()[:12]}"
            reading.sources.add(row._replace(name=name, captions=(prompt,)))


def _open(path: Path, reading: Reading) -> list[Table]:
    hints = replace(reading.hints, prompts_only=True)
    if path.suffix.lower() not in TABLE_SUFFIXES and not hints.caption_column:
        text = reading.text.read(path)
        # Spreadsheet programs save tab-separated tables, with a header, as .txt files too.
        if not likeness_to_header(text.lstrip().partition("\n")[0].split("\t"), hints)[1]:
            lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
            return [
                Table(path, ["text"], lambda: (Row(f"line {n}", {"text": t}) for n, t in lines))
            ]
    return open_tables(path, reading.text, hints)
