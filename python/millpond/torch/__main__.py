"""`python -m millpond.torch build`: fills the cache ahead, as an image's build would."""

import argparse
import sys

from millpond import Error
from millpond.torch import _build


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m millpond.torch")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile for the installed PyTorch; it needs no GPU")
    parser.parse_args()
    try:
        import torch

        for part in ["cuda", "cpu"] if torch.version.cuda else ["cpu"]:
            print(_build.built(part))
    except (Error, ModuleNotFoundError) as why:
        sys.exit(f"error: {why}")


if __name__ == "__main__":
    main()
