#!/usr/bin/env python3
"""Run seatgate from a checkout. With no arguments it serves; `--help` lists the commands."""

from seatgate.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
