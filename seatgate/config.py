"""Every setting, in one frozen object: defaults < TOML file < FRONT_* variables."""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from seatgate.errors import SetupError

NAME = re.compile(
    r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
)  # of a key or a replica; safe in logs and labels
NAME_RULE = "1 to 64 letters, digits, '_', '.' or '-', starting with a letter or digit"
Parser = Callable[[Any], Any]  # raises ValueError with what the value must be


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ValueError("one line of printable text, not empty")
    return value.strip()


def _token(value: object) -> str:
    if not (token := _text(value)).isascii():
        raise ValueError("plain ASCII, as HTTP carries it: look for a curly quote or an accent")
    return token


def _path(value: object) -> Path:
    return Path(_text(value))


def _name(value: object) -> str:
    if not NAME.fullmatch(name := _text(value)):
        raise ValueError(NAME_RULE)
    return name


def parse_url(value: object) -> str:
    try:
        parts = urlsplit(url := _text(value))
        plain = url.isascii() and not re.search(r"[ @?#]", url)
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    except ValueError:
        pass
    raise ValueError("a URL such as http://127.0.0.1:8000")


def url_of(host: str, port: int, *, tls: bool) -> str:
    host = host.strip("[]")
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _number(kind: type[int] | type[float], low: float, high: float) -> Parser:
    def parse(value: object) -> float:
        try:
            if low <= (parsed := kind(str(value))) <= high:
                return parsed
        except ValueError:
            pass
        raise ValueError(f"a {'whole ' * (kind is int)}number from {low} to {high}")

    return parse


def _setting(default: object, parse: Parser, shown: bool = True) -> Any:
    return field(default=default, repr=shown, metadata={"parse": parse})


@dataclass(frozen=True)
class ReplicaConfig:
    """One replica: a shim and the vLLM that it asks."""

    name: str = _setting("main", _name)
    shim: str = _setting("http://127.0.0.1:18191", parse_url)
    vllm: str = _setting("http://127.0.0.1:18199", parse_url)
    relay_port: int | None = _setting(None, _number(int, 1, 65535))


@dataclass(frozen=True)
class Settings:
    """docs/settings.md says what each is for."""

    token: str | None = _setting(None, _token, shown=False)
    token_file: Path | None = _setting(None, _path)
    keys: Path | None = _setting(None, _path)
    bind: str = _setting("127.0.0.1", _text)
    port: int = _setting(8034, _number(int, 0, 65535))
    tls_cert: Path | None = _setting(None, _path)
    tls_key: Path | None = _setting(None, _path)
    shim_file: Path = _setting(Path("/model/h2o_lightning_shim.py"), _path)
    serve_config: Path = _setting(Path("/model/serve_config.json"), _path)
    model_name: str | None = _setting(None, _text)
    model_source: str | None = _setting(None, _text)
    model_revision: str | None = _setting(None, _text)
    cap: int = _setting(32000, _number(int, 1, 10**9))
    max_decisions: int = _setting(64, _number(int, 1, 10**4))
    max_calls: int = _setting(16, _number(int, 1, 1024))
    max_tokens_in_flight: int = _setting(131072, _number(int, 1, 10**9))
    max_requests: int = _setting(512, _number(int, 1, 10**4))
    max_buffered_mib: int = _setting(64, _number(int, 16, 10**5))
    queue_seconds: float = _setting(120.0, _number(float, 0.1, 86400))
    upstream_seconds: float = _setting(300.0, _number(float, 0.1, 86400))
    drain_seconds: float = _setting(120.0, _number(float, 0, 86400))
    replicas: tuple[ReplicaConfig, ...] = (ReplicaConfig(),)

    def default_token(self) -> str | None:
        """The token of the key named `default`. Its file is read anew each time."""
        if self.token_file is None:
            return self.token
        try:
            return _token(read_text(self.token_file, "the token file"))
        except ValueError as rule:
            raise SetupError(f"the token file {self.token_file} must hold {rule}") from None


def _parsers(kind: type[ReplicaConfig] | type[Settings]) -> dict[str, Parser]:
    return {each.name: each.metadata["parse"] for each in fields(kind) if each.metadata}


_PAIR_SETTINGS = (
    "shim",
    "vllm",
    "relay_port",
)  # may stand at the top level, for a seat with one replica


def setting_parsers() -> dict[str, Parser]:
    return _parsers(Settings) | {name: _parsers(ReplicaConfig)[name] for name in _PAIR_SETTINGS}


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(
            f"cannot read {what} {path}: {error.strerror}; check the path and its permissions"
        ) from None
    except UnicodeError:
        raise SetupError(f"{what} {path} is not UTF-8; save it as UTF-8") from None


def load_settings(environ: Mapping[str, str], config: Path | None = None) -> Settings:
    variables = {
        name.removeprefix("FRONT_"): value
        for name, value in environ.items()
        if name.startswith("FRONT_")
    }
    named_config = variables.pop("CONFIG", "")
    config = config or (Path(named_config) if named_config else None)
    from_file, tables = _read_file(config) if config else ({}, [])
    from_variables = _parse(variables, setting_parsers(), lambda name: f"FRONT_{name.upper()}")
    if from_variables.keys() & {"token", "token_file"}:  # two spellings of one setting
        from_file = {
            name: value for name, value in from_file.items() if name not in ("token", "token_file")
        }
    values = from_file | from_variables
    if "token" in values and "token_file" in values:
        raise SetupError("both token and token_file are set; keep one")
    if "tls_key" in values and "tls_cert" not in values:
        raise SetupError("tls_key is set without tls_cert; set both")
    single = {name: values.pop(name) for name in _PAIR_SETTINGS if name in values}
    if single and len(tables) > 1:
        raise SetupError(
            f"{next(iter(single))} is set beside several [[replicas]]; set it in each of them instead"
        )
    return Settings(
        **values, replicas=_distinct([ReplicaConfig(**table | single) for table in tables or [{}]])
    )


def _read_file(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The top-level settings and the [[replicas]] tables. Relative paths start at the file's folder."""
    try:
        document = tomllib.loads(read_text(path, "the config file"))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    tables = document.pop(next((name for name in document if name.lower() == "replicas"), ""), [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SetupError(f"{path}: write each replica as a [[replicas]] table")
    values = _parse(document, setting_parsers(), lambda name: f"{name} in {path}")
    pairs = [
        _parse(table, _parsers(ReplicaConfig), lambda name: f"{name} under [[replicas]] in {path}")
        for table in tables
    ]
    if any("shim" not in pair or "vllm" not in pair for pair in pairs):
        raise SetupError(f"{path}: each [[replicas]] table needs both shim and vllm")
    return (
        {
            name: path.parent / value if isinstance(value, Path) else value
            for name, value in values.items()
        },
        [{"name": f"replica-{index}"} | pair for index, pair in enumerate(pairs, 1)],
    )


def _parse(
    given: Mapping[str, object], parsers: dict[str, Parser], where: Callable[[str], str]
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in given.items():
        name = written.lower()
        if name not in parsers:
            from difflib import get_close_matches

            close = get_close_matches(name.removeprefix("front_"), parsers, n=1)
            remedy = (
                f"did you mean {where(close[0])}?"
                if close
                else "remove it, or see docs/settings.md"
            )
            raise SetupError(f"unknown setting {where(repr(written)[1:-1])}; {remedy}")
        if name in values:
            raise SetupError(f"{where(name)} is set twice, in different letter case; keep one")
        try:
            values[name] = parsers[name](value)
        except ValueError as rule:  # the value is left out: it may be a secret
            raise SetupError(f"{where(name)} must be {rule}") from None
    return values


def _distinct(pairs: list[ReplicaConfig]) -> tuple[ReplicaConfig, ...]:
    for name in ("name", "shim", "relay_port"):
        values = [value for pair in pairs if (value := getattr(pair, name)) is not None]
        if len(set(values)) < len(values):
            raise SetupError(f"two replicas have the same {name}; give each its own")
    for pair in pairs:
        vllm = urlsplit(pair.vllm)
        if (
            pair.relay_port
            and vllm.port == pair.relay_port
            and vllm.hostname in ("127.0.0.1", "localhost")
        ):
            raise SetupError(
                "vllm points at the relay; only the shim's --vllm does, so set vllm to vLLM's own port"
            )
    return tuple(pairs)
