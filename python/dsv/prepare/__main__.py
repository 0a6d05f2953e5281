"""The command line of `dsv prepare`."""

import argparse
import json
import sys
from dataclasses import fields

from dsv import command
from dsv.datasets.dataset import PROMPT_LIST, Hints
from dsv.datasets.layouts import read_dataset
from dsv.encoders import open_encoder
from dsv.errors import UsageError
from dsv.prepare import report
from dsv.prepare.arguments import make_parser
from dsv.prepare.folder import Part, PreparedFolder
from dsv.prepare.options import fit_jobs, fit_options
from dsv.prepare.reindex import reindex
from dsv.prepare.run import Run
from dsv.prepare.split import split_request


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.reindex:
        clips = reindex(arguments.source)
        print(
            json.dumps({"clips": clips})
            if arguments.json
            else f"Indexed {report.count(clips, 'clip')}"
        )
        return 0
    if arguments.out is None:
        parser.error("the following arguments are required: --out")
    run = _set_up(arguments)
    if arguments.check or arguments.mend:
        return _check(run, arguments.mend, arguments.json)
    if arguments.part and not _is_last_part(run, arguments.part, arguments.json):
        return 0

    summary = run.prepare_all(joins_parts=arguments.part is not None)
    if arguments.json:
        sys.stdout.writelines(report.as_json(summary, run.dataset))
    else:
        print(report.describe(summary, run.dataset))
    if summary["clips"] == summary["validation_clips"]:
        print("error: no clip could be prepared for training", file=sys.stderr)
        return command.EXIT_FAILED
    return 0


def _set_up(arguments: argparse.Namespace) -> Run:
    folder = PreparedFolder(arguments.out)
    hints = Hints(**{field.name: getattr(arguments, field.name) for field in fields(Hints)})
    dataset = read_dataset(arguments.source, hints)
    if dataset.layout == PROMPT_LIST and (arguments.needs_clips or arguments.first_frames):
        raise UsageError(
            f"{arguments.source} is a list of prompts, but this job needs clips; a list of prompts "
            "is allowed only with --recipe distill, and without first frames "
            "(training.image_share). If it is a table of videos, name their column with "
            "`dsv prepare --video-column`"
        )
    model = arguments.model
    # A hub model stays at the commit that the folder was prepared with.
    if model == folder.head.get("model") and (commit := folder.head.get("model_commit")):
        model = f"{model}@{commit}"
    encoder = open_encoder(model, arguments.device, first_frames=arguments.first_frames)
    if dataset.layout == PROMPT_LIST and encoder.space.needs_clips:
        raise UsageError(
            f"{arguments.source} is a list of prompts, but {model} needs clips; allowed with a "
            "list of prompts: a text-to-video Wan, MiniMax-H3 or LTX-2"
        )
    variants, changes = fit_options(encoder.space, arguments)
    for change in changes:
        print(f"note: {change}", file=sys.stderr)
    return Run(
        dataset=dataset,
        encoder=encoder,
        variants=variants,
        folder=folder,
        trigger=arguments.trigger,
        split=split_request(
            arguments.validation, arguments.split_by, folder.head.get("options") or {}
        ),
        jobs=fit_jobs(arguments.jobs, variants),
        allow_drop=arguments.allow_drop,
        prune=arguments.prune,
    )


def _check(run: Run, mend: bool, as_json: bool) -> int:
    path = run.folder.path
    if not run.folder.head:
        flag = "--mend" if mend else "--check"
        raise UsageError(f"{flag} needs a prepared folder, and {path} is not one")
    changes = run.check(mend=mend)
    if as_json:
        print(json.dumps(changes._asdict()))
    else:
        if mended := run.folder.mended:
            print(f"Wrote {report.count(mended, 'damaged or missing tensor file')} again")
        if changed := changes.changed_sources:
            print(
                f"New, changed or gone since {path} was prepared: {report.count(changed, 'file')}"
            )
        if damaged := changes.damaged_files:
            print(
                f"Damaged or missing in {path}: {report.count(damaged, 'file')}; prepare it again"
            )
    return command.EXIT_FAILED if any(changes) else 0


def _is_last_part(run: Run, part: Part, as_json: bool) -> bool:
    sources, finished, is_to_join = run.prepare_part(part)
    if is_to_join:
        return True
    if as_json:
        print(json.dumps({"part": part.number, "sources": sources, "finished_parts": finished}))
    else:
        print(
            f"Prepared part {part.number}, {report.count(sources, 'file')}. {finished} of "
            f"{part.parts} parts have finished, and the last to do so joins them."
        )
    return False


if __name__ == "__main__":
    command.run(main)
