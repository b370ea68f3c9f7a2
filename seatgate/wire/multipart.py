"""multipart/form-data: the request's JSON in one part, and an image file in each other part."""

from email.message import Message
from email.parser import BytesHeaderParser

from seatgate.errors import Refusal, invalid
from seatgate.wire.json_text import Json

JSON_PART_NAMES = ("request", "body", "json", "data")
MAX_PARTS = 32
MAX_HEADER_BYTES = 4096  # of one part

File = tuple[str, bytes]  # a part's name and content


def split_form(raw: bytes, content_type: str) -> tuple[bytes, list[File]]:
    """The JSON, and the files in the order sent."""
    try:
        return _split_form(raw, content_type)
    except (ValueError, TypeError):  # as the `email` package reports some bad parameters
        raise _malformed("a header's parameters cannot be read") from None


def _split_form(raw: bytes, content_type: str) -> tuple[bytes, list[File]]:
    documents = []
    files = []
    for headers, content in _parts(raw, content_type):
        name = str(headers.get_param("name", "", header="content-disposition"))
        is_image = headers.get_content_maintype() == "image"
        if name in JSON_PART_NAMES and not is_image:
            documents.append(content)
        elif is_image or headers.get_filename() is not None:
            files.append((name, content))
        else:
            problem = f"the model would not read the form field {name[:80]!r}"
            raise invalid((), problem, "put it in the JSON of the `request` part")
    if len(documents) != 1:
        raise invalid((), "a form needs its JSON in exactly one part", "name that part `request`")
    return documents[0], files


def attach_files(body: Json, files: list[File]) -> Json:
    """A file goes to the asset that names its part. The others go to the end of `images`."""
    assets = body.get("assets")
    entries = assets.values() if isinstance(assets, dict) else ()
    claims = [entry for entry in entries if isinstance(entry, dict) and "part" in entry]
    unclaimed = []
    for name, content in files:
        claimants = [entry for entry in claims if entry["part"] == name]
        if len(claimants) > 1:
            problem = f"several assets name the form part {name[:80]!r}"
            raise invalid(("assets",), problem, "keep one, and mention it wherever it belongs")
        for entry in claimants:
            entry["part"] = content
        if not claimants:
            unclaimed.append(content)
    if unclaimed:
        body["images"] = as_list(body.get("images")) + unclaimed
    return body


def as_list(value: object) -> list[object]:
    """An image field holds one image, a list of them, or null."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _parts(raw: bytes, content_type: str) -> list[tuple[Message, bytes]]:
    """Split on the boundary. The `email` package would read megabytes of image line by line."""
    described = Message()
    described["Content-Type"] = content_type
    boundary = described.get_boundary()
    if not boundary:
        raise _malformed("its Content-Type names no boundary")
    sections = (b"\r\n" + raw).split(b"\r\n--" + boundary.encode(), MAX_PARTS + 1)
    if len(sections) < 2 or not sections[-1].startswith(b"--"):
        raise _malformed(f"it must end with its boundary, after at most {MAX_PARTS} parts")
    parts = []
    for section in sections[1:-1]:
        end = section.find(b"\r\n\r\n", 0, MAX_HEADER_BYTES)
        if end < 0:
            raise _malformed("a part's headers do not end")
        parts.append((BytesHeaderParser().parsebytes(section[:end].lstrip()), section[end + 4 :]))
    return parts


def _malformed(problem: str) -> Refusal:
    return invalid((), f"the form is malformed: {problem}", "let your HTTP library build it")
