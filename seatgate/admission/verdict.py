"""The verdict before a call, and the check after it."""

from dataclasses import dataclass
from typing import Any

from seatgate.admission.call import Call, Size, to_json
from seatgate.admission.count import Count
from seatgate.errors import Refusal


@dataclass(frozen=True)
class Verdict:
    count: Count
    cap: int
    escaped_markers: int

    @property
    def admitted(self) -> bool:
        # A call's total is never below its largest prompt, so this holds both to the cap.
        return not self.count.lower_bound and all(
            size.total <= self.cap for size in self.count.sizes
        )

    def report(self) -> dict[str, Any]:
        """The cap applies to each call, so the figures beside it are the highest of any call."""
        sizes = self.count.sizes
        return {
            "max_prompt_tokens": max(size.largest for size in sizes),
            "shim_accounted_total": max(size.total for size in sizes),
            "cap": self.cap,
            "lower_bound": self.count.lower_bound,
            "escaped_markers": self.escaped_markers,
            "calls": [] if self.count.lower_bound else [_counts(size) for size in sizes],
        }

    def admit(
        self, state: str, calls: list[dict[str, Any]], forwarded: dict[str, Any]
    ) -> list[Call]:
        """All of a request's calls, or none. The state goes as the very text that was counted."""
        if not self.admitted:
            report = self.report()
            at_least = "at least " if self.count.lower_bound else ""
            raise Refusal(
                "max_tokens_exceeded",
                f"admission: {at_least}{report['max_prompt_tokens']} max-prompt / "
                f"{report['shim_accounted_total']} total tokens "
                f"against the {self.cap}-token seat limit; refused, not trimmed",
                "shorten the state or ask fewer questions at once",
                terse=True,
                fields=report,
            )
        prompts = self.count.prompts
        state_json = prompts.state_json if prompts else to_json(state)
        return [
            Call(
                state_json,
                to_json({"questions": questions} | forwarded),
                tuple(questions),
                size,
                prompts,
                tuple(self.count.tails[index]) if prompts else (),
            )
            for index, (questions, size) in enumerate(zip(calls, self.count.sizes, strict=True))
        ]


def _counts(size: Size) -> dict[str, int]:
    return {
        "max_prompt_tokens": size.largest,
        "shim_accounted_total": size.total,
        "shared_head_tokens": size.shared,
    }


def reported_tokens(reply: dict[str, Any]) -> int | None:
    usage = reply.get("usage")
    tokens = usage.get("input_tokens") if isinstance(usage, dict) else None
    return tokens if type(tokens) is int else None


def verify(call: Call, reply: dict[str, Any]) -> None:
    """Withhold an answer unless the shim's account shows that the model read what we counted."""
    answers = reply.get("answers")
    effort = reply.get("effort_used")
    if not isinstance(effort, dict):
        effort = {}
    counted = call.size.total
    reported = reported_tokens(reply)
    if effort.get("state_selection") is not None:
        problem = "the shim cut the state (effort_used.state_selection)"
    elif reported is None:
        problem = "the shim did not report usage.input_tokens"
    elif reported < counted or (reported > counted and not effort.get("reread")):
        problem = f"the shim reports {reported} input tokens where admission counted {counted}"
    elif not isinstance(answers, dict) or not all(
        isinstance(answers.get(name), dict) for name in call.question_ids
    ):
        problem = "the shim left a question unanswered"
    else:
        return
    raise Refusal(
        "answer_withheld",
        f"answer withheld: {problem}",
        "the operator should run `doctor`",
        fields={"shim_accounted_total": counted, "reported_tokens": reported},
    )
