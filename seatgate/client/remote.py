"""What the client commands share: finding the gateway and the token, and wording what goes wrong on the way."""

import argparse
import json
import os
import ssl
from http.client import HTTPMessage
from pathlib import Path

from seatgate.config import Settings, load_settings, parse_url, url_of
from seatgate.errors import Refusal, SetupError
from seatgate.web.client import JSON_HEADERS, Client, Response, TransportError, Unreachable
from seatgate.wire.decide import route_for
from seatgate.wire.decode import MAX_BODY_BYTES

_LOOPBACK = {
    "0.0.0.0": "127.0.0.1",
    "127.0.0.1": "127.0.0.1",
    "localhost": "localhost",
    "::": "::1",
    "::1": "::1",
}
_SPARE_SECONDS = 60  # the gateway's own time-outs come first, since they say what was slow
_OFTEN_A_PROXYS = (413, 429, 503)  # these mean the same without a JSON body


def add_remote_options(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or `--token SECRET` would pass for --token-file
    group = parser.add_argument_group("the gateway")
    group.add_argument(
        "--url", help="its address (default: from the settings bind, port and tls_cert)"
    )
    about = "a file that holds the token (default: FRONT_TOKEN, FRONT_TOKEN_FILE or the config)"
    group.add_argument("--token-file", type=Path, metavar="FILE", help=about)
    about = "PEM certificates to trust (default: the system's, and the setting tls_cert)"
    group.add_argument("--cacert", type=Path, metavar="FILE", help=about)


class Remote:
    def __init__(self, args: argparse.Namespace) -> None:
        settings = load_settings(os.environ, args.config)
        token = (
            Settings(token_file=args.token_file) if args.token_file else settings
        ).default_token()
        if token is None:
            raise SetupError(
                "there is no token; pass --token-file, or set FRONT_TOKEN or FRONT_TOKEN_FILE"
            )
        try:
            self.url: str = parse_url(_own_url(settings) if args.url is None else args.url)
        except ValueError:
            raise SetupError(
                "--url must be the gateway's address, such as http://127.0.0.1:8034"
            ) from None
        self._client = Client(
            self.url, _trust(args, settings) if self.url.lower().startswith("https:") else None
        )
        self._headers = JSON_HEADERS | {"Authorization": f"Bearer {token}"}
        self._seconds = settings.queue_seconds + settings.upstream_seconds + _SPARE_SECONDS

    def request(self, path: str, body: bytes | None = None) -> Response:
        """Raises SetupError for what would befall any other request too."""
        try:
            response = self._client.request(
                "GET" if body is None else "POST", path, body, self._seconds, self._headers
            )
        except TransportError as error:
            raise SetupError(f"the gateway at {self.url} {_trouble(error)}") from None
        if response.status in (401, 403):
            raise SetupError(
                f"{self.url} refused the token ({complaint(response)}); check --token-file or FRONT_TOKEN"
            )
        if response.status in (404, 405) or not (
            response.status in _OFTEN_A_PROXYS or response.json()
        ):
            raise self.not_a_gateway(response)
        return response

    def ask(self, body: bytes) -> Response:
        """Sends a body of any shape as it is, for the gateway to judge."""
        if (
            len(body) > MAX_BODY_BYTES
        ):  # the gateway may hang up on such a body, which would look like an outage
            refusal = Refusal(
                "body_too_large",
                f"the request is over {MAX_BODY_BYTES} bytes",
                "shorten the state",
                terse=True,
            )
            return Response(refusal.status, HTTPMessage(), json.dumps(refusal.body()).encode())
        return self.request(_route(body), body)

    def not_a_gateway(self, response: Response) -> SetupError:
        return SetupError(
            f"{self.url} sent a reply (HTTP {response.status}) that is not the gateway's; check --url"
        )


def complaint(response: Response) -> str:
    """A refusal's message, fit for a terminal."""
    match response.json():
        case {"detail": {"message": message} | [{"msg": message}, *_]} | {"error": message}:
            return harmless(message)
    return f"HTTP {response.status}"


def harmless(text: object) -> str:
    """Control characters are spelled out, so that no text can move the cursor or forge a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def _route(body: bytes) -> str:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        request = None
    return route_for(request if isinstance(request, dict) else {})


def _own_url(settings: Settings) -> str:
    if settings.port == 0:
        raise SetupError(
            "port is 0, so the gateway chose its own; pass --url with the address that it printed"
        )
    return url_of(
        _LOOPBACK.get(settings.bind, settings.bind), settings.port, tls=bool(settings.tls_cert)
    )


def _trust(args: argparse.Namespace, settings: Settings) -> ssl.SSLContext:
    # A certificate seldom names loopback, so there it is recognized by the configured file alone.
    own = args.url is None and args.cacert is None and settings.bind in _LOOPBACK
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = not own
    context.verify_flags |= (
        ssl.VERIFY_X509_PARTIAL_CHAIN
    )  # a certificate can be trusted without its issuer
    if not own and args.cacert is None:
        context.load_default_certs()
    if path := args.cacert or settings.tls_cert:
        try:
            context.load_verify_locations(path)
        except OSError as error:
            cause = (
                "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise SetupError(
                f"cannot trust {path}: {cause}; pass --cacert with a readable PEM file"
            ) from None
    return context


def _trouble(error: TransportError) -> str:
    cause = error.__cause__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"is not trusted ({cause.verify_message}); pass --cacert, and --url with a name on its certificate"
    if isinstance(error, Unreachable) and not isinstance(cause, ssl.SSLError):
        return f"{error}; start it, or pass its address as --url"
    return f"{error}; check that it runs, and whether its address starts with http or https"
