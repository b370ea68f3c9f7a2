"""The flags with which a client command finds the gateway."""

import argparse
import os
from pathlib import Path

from seatgate.client.remote import Remote
from seatgate.config import load_settings


def add_remote_options(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or `--token SECRET` would pass for --token-file
    group = parser.add_argument_group("the gateway")
    group.add_argument(
        "--url", help="its address (default: from the settings bind, port and tls_cert)"
    )
    group.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help="a file that holds the token (default: FRONT_TOKEN, FRONT_TOKEN_FILE or the config)",
    )
    group.add_argument(
        "--cacert",
        type=Path,
        metavar="FILE",
        help="PEM certificates to trust (default: the system's, and the setting tls_cert)",
    )


def connect(args: argparse.Namespace) -> Remote:
    settings = load_settings(os.environ, args.config)
    return Remote(settings, args.url, args.token_file, args.cacert)
