"""The command line. Each command is a module with `configure(parser)` and `run(args)`, imported only when it runs."""

import argparse
import os
import sys
from importlib import import_module

from seatgate import __version__
from seatgate.cli.options import add_config_option
from seatgate.errors import SetupError

COMMANDS = {
    "serve": "run the gateway (the default)",
    "demo": "run the gateway in front of a stub model, with nothing to set up",
    "keys": "add, rotate, revoke and list keys",
    "doctor": "check the settings and the whole seat, and name each remedy",
    "ask": "ask for one decision, or for a file of them",
    "stats": "show a running gateway's figures",
}


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="seatgate",
        description="Admission and auth gateway for a decision model: every request is authenticated, "
        "counted exactly, and either read whole or refused with the count.",
    )
    parser.add_argument("--version", action="version", version=f"seatgate {__version__}")
    add_config_option(parser)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, about in COMMANDS.items():
        command = commands.add_parser(
            name, help=about, description=about[0].upper() + about[1:] + "."
        )
        if name != "demo":
            add_config_option(command)
        if name in words:
            import_module(f"seatgate.cli.{name}").configure(command)
    args = parser.parse_args(words, argparse.Namespace(config=None))
    try:
        status: int = import_module(f"seatgate.cli.{args.command or 'serve'}").run(args)
        sys.stdout.flush()
    except SetupError as error:
        print(f"seatgate: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
