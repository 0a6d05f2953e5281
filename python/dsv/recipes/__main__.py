"""`python -m dsv.recipes`: one rank of a recipe's job, or a tool that reads its checkpoint.

A worker starts the ranks. `dsv sample` and `dsv export` start the tools, and `dsv train` starts
the check of a job.
"""

import argparse
import os
import re
import warnings
from pathlib import Path
from typing import Any

from dsv import command
from dsv.errors import UsageError


def _local_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"got {text!r}; allowed: a path, not a URL")
    return Path(text)


def _file_size(text: str) -> int:
    """The bytes in a size such as 500MB or 2GiB."""
    if not (match := re.fullmatch(r"([1-9]\d*) *(?:([kmgt])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"got {text!r}; allowed: a size such as 500MB or 2GiB")
    count, prefix, binary = match.groups()
    return int(int(count) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dsv")
    tools = parser.add_subparsers(dest="tool", required=True)
    tools.add_parser("rank")
    check = tools.add_parser("check")
    check.add_argument("job", type=Path, help="a serialised JobSpec")
    check.add_argument("--model", help="the pipeline whose encoders will prepare the data")
    sample = tools.add_parser("sample", description="Generates a video.", allow_abbrev=False)
    export = tools.add_parser("export", description="Writes weights.", allow_abbrev=False)
    for add in (sample.add_argument, export.add_argument):
        add("checkpoint", type=Path, metavar="RUN")
        add("--out", type=_local_path, required=True)
        add("--weights", choices=("ema", "trained"), help="(default: ema, if the job kept one)")
        add("--model", type=Path, metavar="DIR", help="the pretrained pipeline, if it has moved")
        add("--pretrained", type=Path, metavar="DIR", help="the transformer, if not --model's")
        add("--allow-changed-inputs", action="store_true", help="use a LoRA on other base weights")

    add = sample.add_argument
    add("--overwrite", action="store_true", help="replace --out even if it is not a sample")
    add("--prompt", help="(default: the job's first, or a training clip's caption)")
    add("--negative-prompt", help="(default: the job's or the model's)")
    add("--image", type=Path, metavar="FILE", help="the video's first frame")
    add("--last-image", type=Path, metavar="FILE", help="its last frame")
    add("--frames", type=command.between(int, 1, 4096), metavar="N")
    add("--size", metavar="WxH")
    add("--steps", type=command.between(int, 1, 1000), metavar="N")
    add("--guidance", type=command.between(float, 0, 100), metavar="G")
    add("--shift", type=command.between(float, 0.01, 100), metavar="S")
    add("--seed", type=command.between(int, 0, 2**63 - 1), metavar="N")
    add("--lora-strength", type=command.between(float, -10, 10), metavar="S")
    add("--attention", choices=("dense", "dsv"), default="dense")
    add("--sampler", choices=("euler",))
    add("--beside", action="store_true", help="show a training clip to the right of the video")
    add("--device", default="auto", help="cpu, cuda:INDEX or auto")
    add("--threads", type=command.between(int, 1, 4096), metavar="N")

    add = export.add_argument
    add("--format", choices=("diffusers",))
    add("--dtype", choices=("fp32", "bf16"), default="fp32")
    add("--merge-lora", action="store_true", help="write a whole model with the LoRA added in")
    add("--max-file-size", type=_file_size, default="5GB", help="split a larger model")
    return parser


def _choose_device(device: str) -> None:
    """This must come before PyTorch first looks for a GPU."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise UsageError(f"--device is {device}; allowed: cpu, cuda:INDEX or auto")
    os.environ |= {"WORLD_SIZE": "1", "LOCAL_RANK": match[1] or "0"}
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _run_rank() -> int:
    import torch

    import dsv.job
    from dsv.recipes import loop, placement, trainer

    placement.join_ranks()
    job, show_in_log = dsv.job.connect(), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], file: str, *rest: Any) -> None:  # noqa: ANN401
        """What attention warns the trainer of is for the user, and other warnings for the log."""
        if file == trainer.__file__:
            job.warn(str(message))
        else:
            show_in_log(message, category, file, *rest)

    warnings.showwarning = show  # type: ignore[assignment]
    try:
        loop.train(job.spec, job)
    except UsageError as error:
        job.refuse(str(error))
        raise
    except torch.OutOfMemoryError:
        job.refuse(
            "a GPU ran out of memory; set training.memory_limit_gib lower, so that more blocks "
            "stay in host memory, or use shorter clips or more ranks"
        )
        raise
    torch.distributed.destroy_process_group()
    return 0


def main(argv: list[str] | None = None) -> int:
    options, unknown = _parser().parse_known_args(argv)
    if unknown:
        raise UsageError(
            f"`dsv {options.tool}` does not take {unknown[0]} for a run of a recipe; leave it out"
        )
    if options.tool == "rank":
        return _run_rank()
    _choose_device(getattr(options, "device", "cpu"))
    from dsv.recipes.commands import check, export, sample

    if options.tool == "check":
        check.check(options.job, options.model)
        return 0
    (sample.sample if options.tool == "sample" else export.export)(options)
    print("Wrote", command.printable(str(options.out)))
    return 0


if __name__ == "__main__":
    command.run(main)
