"""The `pilr` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import pilr
from pilr.paper import EXPERIMENTS, report, run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pilr", description=pilr.__doc__)
    parser.add_argument("--version", action="version", version=pilr.__version__)
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "reproduce", help="run the paper's experiments"
    )
    command.add_argument("name", choices=[*EXPERIMENTS, "all"])
    command.add_argument(
        "--out", type=Path, default=Path("results"), help="the folder for NAME.json and the pictures (results)"
    )
    command.add_argument("--seeds", type=int, default=10, help="draws of each setting (10)")
    command.add_argument("--jobs", type=int, default=-1, help="worker processes; -1 is one for each core (-1)")
    return parser


def _show(text: str) -> None:
    try:
        print(text)
    except UnicodeEncodeError:  # a narrow encoding must not cost the results of a long run
        print(text.replace(" ± ", "+/-"))


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1 or arguments.jobs == 0:
        parser.error(f"--seeds must be at least 1 and --jobs not 0, got {arguments.seeds} and {arguments.jobs}")
    folder = arguments.out.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in EXPERIMENTS if arguments.name == "all" else [arguments.name]:
            rows = run(EXPERIMENTS[name], arguments.seeds, arguments.jobs, name)
            _show(
                f"\n{name}: mean squared error ± its standard deviation over {arguments.seeds} seeds, against noisy "
                f"(and clean) targets\n\n{report.table(rows)}"
            )
            if warned := sorted({kind for row in rows for kind in row["warnings"]}):
                print(f"\nSome fits gave {' or '.join(warned)}; {name}.json lists the settings.", flush=True)
            (folder / f"{name}.json").write_text(
                json.dumps({"experiment": name, "seeds": arguments.seeds, "cells": rows}, indent=1)
            )
            try:
                report.pictures(name, rows, folder)
            except ImportError:
                print("No pictures were drawn, since matplotlib is missing; install pilr[plot].", file=sys.stderr)
    except OSError as error:
        parser.exit(1, f"pilr: cannot write to {folder}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "pilr: interrupted; finished experiments are saved\n")
