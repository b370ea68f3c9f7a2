"""`keys`: edit the key file. A running gateway picks up each change by itself."""

import argparse
import math
import os
import re
import secrets
import sys
import time
from dataclasses import replace
from datetime import UTC, datetime

from seatgate.access.keyfile import (
    DEFAULT_KEY,
    MAX_TIME,
    SCOPES,
    Key,
    digest_of,
    editing_keys,
    read_keys,
)
from seatgate.cli.options import add_config_option
from seatgate.cli.table import table
from seatgate.config import load_settings
from seatgate.errors import SetupError

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_WHEN = (
    "a span such as 90d, 12h, 30m or 45s, "
    "or a date such as 2031-06-30 (UTC unless it gives an offset)"
)


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    add = actions.add_parser("add", help="make a key and print its token, once")
    rotate = actions.add_parser("rotate", help="give a key a new token and print it, once")
    revoke = actions.add_parser("revoke", help="delete a key")
    listing = actions.add_parser("list", help="show the keys, without tokens")
    for action in add, rotate, revoke:
        action.add_argument("name", metavar="NAME")
    add.add_argument("--rpm", type=int, metavar="N", help="requests a minute (default: no limit)")
    add.add_argument("--tpm", type=int, metavar="N", help="tokens a minute (default: no limit)")
    add.add_argument(
        "--weight", type=float, default=1.0, metavar="W", help="share of a busy model (default: 1)"
    )
    add.add_argument(
        "--scope", action="append", choices=SCOPES, help="repeat it for both (default: decide)"
    )
    rotate.add_argument(
        "--grace", type=int, default=0, metavar="SECONDS", help="how long the old token still works"
    )
    for action in add, rotate:
        action.add_argument("--expires", type=_moment, metavar="WHEN", help=_WHEN)
    for action in add, rotate, revoke, listing:
        add_config_option(action)


def run(args: argparse.Namespace) -> int:
    path = load_settings(os.environ, args.config).keys
    if path is None:
        remedy = "set FRONT_KEYS, or pass --config with a file that sets keys"
        raise SetupError("no key file is named", remedy)
    if args.action == "list":
        print(_listing(read_keys(path)))
        return 0
    if args.name == DEFAULT_KEY:
        cause = f"{DEFAULT_KEY} is the key of FRONT_TOKEN and is not kept in the file"
        raise SetupError(cause, "choose another name")
    token = "sg_" + secrets.token_urlsafe(32)
    with editing_keys(path) as keys:
        if args.action != "add" and args.name not in keys:
            cause = f"{path} has no key named {args.name!r}"
            raise SetupError(cause, "`keys list` shows the names")
        try:
            summary = _edit(keys, args, digest_of(token))
        except ValueError as rule:
            raise SetupError(str(rule)) from None
    print(summary, file=sys.stderr)
    if args.action != "revoke":
        print(token)
    return 0


def _edit(keys: dict[str, Key], args: argparse.Namespace, digest: str) -> str:
    name = args.name
    if args.action == "revoke":
        del keys[name]
        return f"Revoked key {name}."
    if args.action == "rotate":
        keys[name] = _rotated(keys[name], args, digest)
        return (
            f"Rotated key {name}; the old token works for {args.grace} s more. "
            "The new one is shown this once."
        )
    if name in keys:
        remedy = f"use `keys rotate {name}` for a new token, or revoke it first"
        raise SetupError(f"key {name} exists", remedy)
    scopes = tuple(sorted(set(args.scope or ["decide"])))
    keys[name] = Key(name, digest, scopes, args.rpm, args.tpm, args.weight, args.expires)
    return f"Added key {name}. Its token is shown this once."


def _rotated(key: Key, args: argparse.Namespace, digest: str) -> Key:
    now = int(time.time())
    if args.grace < 0:
        raise SetupError("--grace is negative", "give 0 or more seconds")
    if _has_passed(key.expires) and args.expires is None:
        cause = f"key {key.name} has expired, and so would its new token"
        raise SetupError(cause, "pass --expires")
    rotated = replace(key, digest=digest, expires=args.expires or key.expires)
    if not args.grace:
        return replace(rotated, old_digest=None, old_expires=None)
    grace_ends = min(now + 1 + args.grace, key.expires or MAX_TIME)
    return replace(rotated, old_digest=key.digest, old_expires=grace_ends)


def _moment(text: str) -> int:
    span = re.fullmatch(r"([0-9]{1,9})([smhd])", text.lower())
    if span:
        moment = time.time() + int(span[1]) * _UNIT_SECONDS[span[2]]
    else:
        try:
            parsed = datetime.fromisoformat(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be {_WHEN}") from None
        moment = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    if moment <= time.time():
        raise argparse.ArgumentTypeError("must lie in the future")
    return math.ceil(moment)


def _has_passed(moment: int | None) -> bool:
    return moment is not None and moment <= time.time()


def _iso_time(moment: int | None) -> str | None:
    if moment is None:
        return None
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def _listing(keys: dict[str, Key]) -> str:
    rows: list[tuple[object, ...]] = [
        ("NAME", "SCOPES", "RPM", "TPM", "WEIGHT", "EXPIRES", "OLD TOKEN UNTIL")
    ]
    for key in keys.values():
        scopes = ",".join(key.scopes)
        expires = "expired" if _has_passed(key.expires) else _iso_time(key.expires)
        grace_ends = None if _has_passed(key.old_expires) else _iso_time(key.old_expires)
        rows.append((key.name, scopes, key.rpm, key.tpm, f"{key.weight:g}", expires, grace_ends))
    return table(rows)
