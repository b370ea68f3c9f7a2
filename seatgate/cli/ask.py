"""`ask`: one decision, shown as bars or JSON, or a file of requests."""

import argparse
import io
import json
import sys
from pathlib import Path
from typing import Any

from seatgate.client.batch import run_batch
from seatgate.client.remote import Remote, add_remote_options, complaint, harmless
from seatgate.config import read_text
from seatgate.errors import SetupError

BAR_WIDTH = 30
DEFAULT_CONCURRENCY, MAX_CONCURRENCY = 16, 128
_NAME = "answer"  # of the one question that flags can ask


def configure(parser: argparse.ArgumentParser) -> None:
    one = parser.add_argument_group("one decision")
    about = "without it, standard input is a whole JSON request"
    one.add_argument("question", nargs="?", metavar="QUESTION", help=about)
    about = "give it once for each choice (default: a yes/no question)"
    one.add_argument("--option", action="append", metavar="NAME[=DESCRIPTION]", help=about)
    state = one.add_mutually_exclusive_group()
    state.add_argument(
        "--state", metavar="TEXT", help="what the question is about (default: standard input)"
    )
    state.add_argument("--state-file", type=Path, metavar="FILE", help="the same, from a file")
    one.add_argument(
        "--json", action="store_true", help="print the gateway's reply instead of bars"
    )
    many = parser.add_argument_group("a file of requests")
    many.add_argument(
        "--batch", metavar="FILE", help="one JSON request on each line; - is standard input"
    )
    about = "where the results go; the same command resumes it (default: standard output)"
    many.add_argument("--output", type=Path, metavar="FILE", help=about)
    many.add_argument(
        "--concurrency",
        type=int,
        metavar="N",
        help=f"requests at once (default: {DEFAULT_CONCURRENCY})",
    )
    add_remote_options(parser)
    parser.epilog = (
        "Exit status: 0 all answered, 1 something refused or failed, 2 could not run or go on."
    )


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    remote = Remote(args)
    if args.batch is not None:
        return run_batch(remote, args.batch, args.output, args.concurrency or DEFAULT_CONCURRENCY)
    body = (
        _standard_input("a QUESTION, or pipe in a JSON request")
        if args.question is None
        else _request(args)
    )
    response = remote.ask(body)
    reply = response.json()
    if args.json:
        print(json.dumps(reply, indent=2))
    if response.status != 200:
        print(f"seatgate: {complaint(response)}", file=sys.stderr)
        if "cap" in reply:
            print(_counts(reply), file=sys.stderr)
        return 1
    if not args.json:
        try:
            blocks = [_bars(args.question or name, answer) for name, answer in _answers(reply)]
            text = "\n\n".join([*blocks, _counts(reply["_admission"])])
        except (LookupError, TypeError, ValueError, AttributeError):
            raise SetupError(
                f"the reply from {remote.url} cannot be drawn as bars; --json shows it"
            ) from None
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a terminal may lack the bars' characters
        print(text)
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.question is None and (args.option, args.state, args.state_file) != (None, None, None):
        raise SetupError(
            '--option, --state and --state-file need a question, as in: ask "Is it urgent?" --state TEXT'
        )
    if args.question is not None and args.batch is not None:
        raise SetupError("a batch holds its own questions; give either QUESTION or --batch")
    if args.batch is None and (args.output, args.concurrency) != (None, None):
        raise SetupError("--output and --concurrency are for a file of requests; add --batch FILE")
    if args.concurrency is not None and not 1 <= args.concurrency <= MAX_CONCURRENCY:
        raise SetupError(f"--concurrency must be from 1 to {MAX_CONCURRENCY}")


def _standard_input(wanted: str) -> bytes:
    if sys.stdin is None or sys.stdin.isatty() or not (data := sys.stdin.buffer.read()).strip():
        raise SetupError(f"nothing came on standard input; give {wanted}")
    return data


def _state(args: argparse.Namespace) -> str:
    if args.state is not None:
        return str(args.state)
    if args.state_file:
        return read_text(args.state_file, "the state file").rstrip("\n")
    data = _standard_input("--state or --state-file, or pipe the state in")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().rstrip("\n")
    except UnicodeError:
        raise SetupError("standard input is not UTF-8; save the state as UTF-8") from None


def _request(args: argparse.Namespace) -> bytes:
    question = {"type": "noul", "instructions": args.question}
    if args.option:
        pairs = [option.partition("=") for option in args.option]
        criteria = {name.strip(): description.strip() or None for name, _, description in pairs}
        if len(criteria) < max(2, len(pairs)) or "" in criteria:
            raise SetupError(
                "give --option twice or more, each with a name of its own, or never for a yes/no question"
            )
        question |= {"type": "choice", "criteria": criteria}
    request = {"state": _state(args), "questions": {_NAME: question}}
    return json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace")


def _answers(reply: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    if "answers" in reply:
        return list(reply["answers"].items())
    return [(result["id"], result["native"]) for result in reply.get("results", [reply])]


def _bars(title: str, answer: dict[str, Any]) -> str:
    if answer["type"] == "noul":
        shares = {"yes": answer["noul"], "no": 1 - answer["noul"]}
        verdict = "yes" if answer.get("decision", answer["noul"] >= 0.5) else "no"
    else:
        shares = answer["probabilities"]
        verdict = f"{answer['score']:.2f}" if answer["type"] == "score" else answer["choice"]
    legend = answer.get("legend", {})
    lines = [f"{title}  ->  {verdict}"]
    for (
        name,
        share,
    ) in shares.items():  # names go last, where wide characters cannot push a bar aside
        label = f"{name}: {legend[name]}" if name in legend else name
        lines.append(f"  {'█' * round(share * BAR_WIDTH):.<{BAR_WIDTH}} {share:6.1%}  {label}")
    return "\n".join(map(harmless, lines))


def _counts(admission: dict[str, Any]) -> str:
    largest, total, cap = (
        admission.get(name) for name in ("max_prompt_tokens", "shim_accounted_total", "cap")
    )
    at_least = "at least " if admission.get("lower_bound") else ""
    return harmless(f"tokens: {at_least}{largest} in the largest prompt, {total} in all, cap {cap}")
