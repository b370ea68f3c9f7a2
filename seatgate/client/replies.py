"""Reading the gateway's replies, on any decision route."""

from seatgate.web.client import Response
from seatgate.wire.json_text import Json


def outcome_of(response: Response) -> str:
    """A request that "failed" may fare better later. One that is "refused" needs a change."""
    if response.status == 200:
        return "answered"
    if response.status in (408, 429) or response.status >= 500:
        return "failed"
    return "refused"


def revision_of(reply: Json) -> str | None:
    """The model revision that gave an answer."""
    match reply:
        case {"_admission": {"model_revision": str(revision)}}:
            return revision
    return None


def refusal_reason(response: Response) -> str:
    match response.json():
        case {"detail": {"error_type": str(reason)} | [{"type": str(reason)}, *_]}:
            return reason
    return f"http_{response.status}"


def error_message(response: Response) -> str:
    match response.json():
        case {"detail": {"message": message} | [{"msg": message}, *_]} | {"error": message}:
            return str(message)
    return f"HTTP {response.status}"
