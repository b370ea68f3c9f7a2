"""Flags that several commands share."""

import argparse
from pathlib import Path


def add_config_option(parser: argparse.ArgumentParser) -> None:
    """Add --config, which is accepted both before and after a command's name."""
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        default=argparse.SUPPRESS,  # or a command's default would overwrite an earlier --config
        help="a TOML file of settings (or FRONT_CONFIG); FRONT_* variables win over it",
    )
