"""The requests of a run: the rubric's check, and each record's questions in as few as will fit."""

from pathlib import Path
from typing import NamedTuple

from seatgate.client.judge.records import Problem
from seatgate.client.judge.rubric import Prompt, Rubric
from seatgate.client.judge.store import NewAnswer, Store
from seatgate.client.judge.worklist import Task
from seatgate.client.remote import Remote, json_bytes
from seatgate.client.replies import error_message, outcome_of, refusal_reason, revision_of
from seatgate.client.runner import OneRevision
from seatgate.client.sender import Sender
from seatgate.errors import SetupError
from seatgate.web.client import Response
from seatgate.wire.json_text import Json

ASK_ROUTE = "/v1/systemone"
COUNT_ROUTE = "/v1/count"


class TaskResult(NamedTuple):
    digest: bytes
    tokens: int  # paid or, in a dry run, still to pay
    problem: Problem | None


def check_rubric(sender: Sender, path: Path, document: Json) -> str:
    """Have the gateway check the questions, without the model. Returns the model's revision."""
    response = sender.post(COUNT_ROUTE, json_bytes({"state": "-"} | document))
    sender.raise_if_stopped()
    if outcome_of(response) == "refused":
        raise SetupError(f"the rubric {path} is refused: {error_message(response)}")
    if response.status != 200:
        raise SetupError(f"the rubric could not be checked: {error_message(response)}")
    counts = response.json()
    if not counts.get("lower_bound") and counts.get("max_prompt_tokens", 0) > counts.get("cap", 0):
        cause = (
            f"a question in the rubric {path} is over the cap of {counts['cap']} tokens by itself"
        )
        raise SetupError(cause, "shorten it")
    revision = counts.get("model_revision")
    if not isinstance(revision, str):
        raise SetupError("the gateway does not name its model's revision", "upgrade the gateway")
    return revision


def check_thresholds(remote: Remote, rubric: Rubric) -> None:
    """Some shims move every unsure yes/no probability out to a floor, such as 0.801 or 0.199."""
    chosen = {
        each.id: each.threshold for each in rubric.questions if each.threshold not in (None, 0.5)
    }
    if not chosen:
        return
    match remote.request("/health").json():
        case {"backend": {"noul_floor": {"value": float(floor)}}}:
            for name, threshold in chosen.items():
                if threshold and 1 - floor < threshold <= floor:
                    raise SetupError(
                        f"the threshold of {name!r} would act as 0.5, since this model gives no "
                        f"yes/no probability between {1 - floor:.3f} and {floor:.3f}",
                        "choose one outside that range, or ask a choice of two options",
                    )


class Asker:
    """Gets one task's missing answers into the store. Many threads use it at once."""

    def __init__(
        self, sender: Sender, rubric: Rubric, store: Store, revision: str, *, dry_run: bool
    ) -> None:
        self._sender = sender
        self._rubric = rubric
        self._store = store
        self._revision = revision
        self._dry_run = dry_run
        self._guard = OneRevision(
            revision, "when every replica runs one revision, run the same command again"
        )

    def ask(self, task: Task) -> TaskResult:
        try:
            digest, images = task.content.load()
        except SetupError as error:
            return TaskResult(task.digest, 0, Problem("failed", "unreadable", str(error)))
        if digest != task.digest:
            problem = Problem("failed", "changed", "its image changed during the run")
            return TaskResult(task.digest, 0, problem)
        missing = self._store.missing(self._revision, digest)
        groups = [[self._rubric.prompts[identity] for identity in missing]]
        tokens = 0
        while groups:
            prompts = groups.pop(0)
            response = self._post(task.content.state, images, prompts)
            counts = _counts_if_over_cap(response)
            if counts and len(prompts) > 1 and counts["max_prompt_tokens"] <= counts["cap"]:
                groups += _split(prompts, counts)
            elif counts:
                return TaskResult(digest, tokens, _too_long(counts))
            elif response.status != 200:
                return TaskResult(digest, tokens, _refusal(response))
            elif self._dry_run:
                tokens += response.json()["charged_tokens"]
            else:
                tokens += self._save(digest, prompts, response.json())
        return TaskResult(digest, tokens, None)

    def _post(self, state: bytes, images: list[bytes], prompts: list[Prompt]) -> Response:
        questions = {f"q{index}": prompt.question for index, prompt in enumerate(prompts)}
        # Joined from pieces that are JSON already, so that a large image is copied only once.
        pieces = [b'{"state":', state]
        if images:
            pieces += [b',"images":["', b'","'.join(images), b'"]']
        rest = json_bytes({"questions": questions} | self._rubric.fields)
        body = b"".join([*pieces, b",", rest.removeprefix(b"{")])
        return self._sender.post(COUNT_ROUTE if self._dry_run else ASK_ROUTE, body)

    def _save(self, digest: bytes, prompts: list[Prompt], reply: Json) -> int:
        """Returns what the request cost."""
        answers = []
        try:
            tokens = int(reply["_admission"]["charged_tokens"])
            for index, prompt in enumerate(prompts):
                probabilities = prompt.probabilities(reply["answers"][f"q{index}"])
                share = (tokens + index) // len(prompts)  # these add up to `tokens` exactly
                answers.append(NewAnswer(prompt.identity, probabilities, share))
        except (LookupError, TypeError, ValueError):
            raise _unusable_reply() from None
        revision = revision_of(reply)
        if revision is None:
            raise _unusable_reply()
        # Answers of a new revision are saved too: the next run will want them.
        self._store.save(revision, digest, answers)
        self._guard.check(revision)
        return tokens


def _counts_if_over_cap(response: Response) -> Json | None:
    if response.status == 200:
        reply = response.json()
        return reply if reply.get("admitted") is False else None
    return response.json() if refusal_reason(response) == "max_tokens_exceeded" else None


def _split(prompts: list[Prompt], counts: Json) -> list[list[Prompt]]:
    """Smaller groups that are likely to fit. Each pays for the record again, so they are few."""
    size = len(prompts) // 2
    if counts["calls"]:  # empty where the gateway stopped counting early
        record_tokens = counts["calls"][0]["shared_head_tokens"]
        room = counts["cap"] - record_tokens
        needed = counts["shim_accounted_total"] - record_tokens
        size = max(1, len(prompts) * room // needed)
    return [prompts[start : start + size] for start in range(0, len(prompts), size)]


def _too_long(counts: Json) -> Problem:
    over = max(1, counts["max_prompt_tokens"] - counts["cap"])
    at_least = "at least " if counts["lower_bound"] else ""
    message = (
        f"with its longest question it is {at_least}{over:,} tokens over the cap of "
        f"{counts['cap']:,}; shorten it"
    )
    return Problem("refused", "max_tokens_exceeded", message, over)


def _refusal(response: Response) -> Problem:
    return Problem(outcome_of(response), refusal_reason(response), error_message(response))


def _unusable_reply() -> SetupError:
    return SetupError(
        "a reply lacks an answer, its cost or the model's revision",
        "run `seatgate doctor` on the gateway's machine",
    )
