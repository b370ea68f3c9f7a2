"""A real decision on one replica, counted and verified as the gateway would."""

from collections.abc import Iterator
from functools import partial

from seatgate.admission.count import Count, TokenCounter
from seatgate.admission.model import Model
from seatgate.admission.verdict import Verdict, verify
from seatgate.backend.health import ProbeResult
from seatgate.backend.probe import SAMPLE
from seatgate.backend.replica import Replica
from seatgate.cli.doctor.finding import Finding, failure, ok, warning
from seatgate.config import Settings
from seatgate.errors import Refusal
from seatgate.web.client import TransportError

DECISION_SECONDS = 120.0  # a model's first answer is slow
_STATE = {"客户": "要求退款。", "note": SAMPLE, "items": [1, None, "ends in blanks  "]}
_QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Is a refund asked for?"},
    "team": {
        "type": "choice",
        "instructions": "Is it for 财务?",
        "criteria": {"billing": "money", "web": None},
    },
}


def check_decisions(replica: Replica, report: ProbeResult, model: Model) -> Iterator[Finding]:
    """The relay knows nothing of this call, so the shim's count is vLLM's own."""
    check = f"{replica.name}: decision"
    tokenize = partial(replica.tokenize, seconds=DECISION_SECONDS)
    renderer = model.renderer
    state = renderer.state_text(_STATE)
    cap = report.room or Settings.cap  # not the setting, which may be too low for this decision

    def count(joiner_id: int | None) -> Count:
        counter = TokenCounter(renderer, tokenize, cap, joiner_id)
        return counter.count(state, [_QUESTIONS], lambda *_: ())

    remedy = (
        "point shim_file and serve_config at the files that this shim runs with, "
        "and read its log and vLLM's"
    )
    try:
        counted = count(report.joiner_id)
        yield _check_seam(f"{replica.name}: seam", counted, count(None))
        (call,) = Verdict(counted, cap, 0).admit(state, [_QUESTIONS], {})
        verify(call, replica.ask(call.body(), DECISION_SECONDS).json())
    except TransportError as error:
        yield failure(check, str(error), remedy)
    except Refusal as refusal:
        yield failure(check, refusal.cause, remedy)  # its own remedy is meant for a caller
    else:
        yield ok(check, f"the shim and the gateway both count {call.size.total} tokens")


def _check_seam(check: str, by_seam: Count, whole: Count) -> Finding:
    """The seam is where a prompt's question starts. It lets the state be tokenized only once."""
    remedy = "serve the model with its own tokenizer and chat template"
    if by_seam.prompts is None:
        problem = "there is none, so each prompt is tokenized whole: exact, but slow"
        return warning(check, problem, remedy)
    if _figures(by_seam) != _figures(whole):
        return failure(check, "counting in one call and counting each prompt disagree", remedy)
    return ok(check, "counting in one call equals counting each prompt whole")


def _figures(count: Count) -> list[tuple[int, int, int]]:
    return [(size.largest, size.total, size.shared) for size in count.sizes]
