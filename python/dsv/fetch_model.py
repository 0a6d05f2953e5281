"""`python -m dsv.fetch_model`: downloads a pretrained model's transformers from the hub."""

import argparse

from dsv import command
from dsv.hub import fetch_transformers


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dsv.fetch_model", description="Prints the folder that holds the model."
    )
    parser.add_argument("name", metavar="OWNER/NAME[@REVISION]")
    print(fetch_transformers(parser.parse_args(argv).name))
    return 0


if __name__ == "__main__":
    command.run(main)
