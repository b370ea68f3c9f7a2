#!/usr/bin/env python3
"""Build dist/seatgate.pyz and its checksum. The same sources give the same bytes, on any machine and Python."""

import argparse
import hashlib
import io
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("seatgate", "shim_stub")
SHEBANG = b"#!/usr/bin/env python3\n"


def members() -> dict[str, bytes]:
    """What the wheel holds. All of it is text, whose line ends git may have changed in this checkout."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    patterns = ["*.py", *project["tool"]["setuptools"]["package-data"]["*"]]
    found = [
        path
        for package in PACKAGES
        for pattern in patterns
        for path in (ROOT / package).rglob(pattern)
    ]
    files = {
        path.relative_to(ROOT).as_posix(): path.read_bytes().replace(b"\r\n", b"\n")
        for path in [ROOT / "LICENSE", *found]
        if not path.name.startswith(".")
    }
    return files | {"__main__.py": files["seatgate/__main__.py"]}


def archive(files: dict[str, bytes]) -> bytes:
    """Uncompressed, because builds of zlib differ, and without bytecode, because versions of Python do."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            entry.create_system, entry.external_attr = 3, 0o100644 << 16  # Unix, rw-r--r--
            zipped.writestr(entry, files[name])
    return (
        SHEBANG + buffer.getvalue()
    )  # offsets start after the first line, so it may be edited to name a Python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=ROOT / "dist", help="where to write (default: dist)"
    )
    target: Path = parser.parse_args().folder / "seatgate.pyz"
    content = archive(members())
    checksum = f"{hashlib.sha256(content).hexdigest()}  {target.name}\n"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        target.chmod(0o755)
        target.with_suffix(".pyz.sha256").write_bytes(checksum.encode())
    except OSError as error:
        raise SystemExit(f"cannot write {target}: {error.strerror}; name another folder") from None
    print(checksum, end="")


if __name__ == "__main__":
    main()
