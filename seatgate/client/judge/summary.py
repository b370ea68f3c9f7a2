"""The figures of a run, gathered row by row in a fixed amount of memory."""

import bisect
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from seatgate.client.judge.output import Row
from seatgate.client.judge.rubric import Answer, Question
from seatgate.client.judge.worklist import Listed

LEAST_CERTAIN_KEPT = 5
PROBLEMS_KEPT = 10


@dataclass
class QuestionTally:
    question: Question
    wins: list[int]  # by option
    flipped: int = 0
    compared: int = 0  # records that the earlier revision answered too
    changed: int = 0


class Doubt(NamedTuple):
    """A record's least certain answer."""

    margin: float  # between the two likeliest options
    record_id: str
    question_id: str
    options: list[tuple[float, str]]  # those two, each after its probability


class Summary:
    def __init__(self, questions: list[Question], earlier_revision: str | None) -> None:
        self.earlier_revision = earlier_revision
        self.tallies = [QuestionTally(each, [0] * len(each.prompt.options)) for each in questions]
        self.outcomes: Counter[str] = Counter()
        self.least_certain: list[Doubt] = []
        self.problems: list[Listed] = []  # the first few

    def add(self, row: Row) -> None:
        problem = row.record.problem
        self.outcomes[problem.status if problem else "answered"] += 1
        if problem and len(self.problems) < PROBLEMS_KEPT:
            self.problems.append(row.record)
        closest: tuple[Question, Answer] | None = None
        smallest_margin = 1.0
        for tally, answer in zip(self.tallies, row.answers, strict=True):
            if answer is None:
                continue
            probabilities, winner, flipped = answer
            tally.wins[winner] += 1
            if flipped:
                tally.flipped += 1
            ranked = sorted(probabilities)
            if len(ranked) > 1 and ranked[-1] - ranked[-2] < smallest_margin:
                smallest_margin = ranked[-1] - ranked[-2]
                closest = tally.question, answer
        if closest:
            self._add_doubt(row.record.id, smallest_margin, *closest)

    def compare(self, now: list[Answer | None], before: list[Answer | None]) -> None:
        """Count one record's answers against the earlier revision's."""
        for tally, new, old in zip(self.tallies, now, before, strict=True):
            if new and old:
                tally.compared += 1
                if new.winner != old.winner:
                    tally.changed += 1

    def _add_doubt(self, record_id: str, margin: float, question: Question, answer: Answer) -> None:
        is_full = len(self.least_certain) == LEAST_CERTAIN_KEPT
        if is_full and margin >= self.least_certain[-1].margin:
            return
        options = sorted(zip(answer.probabilities, question.prompt.options, strict=True))
        doubt = Doubt(margin, record_id, question.id, [options[-1], options[-2]])
        bisect.insort(self.least_certain, doubt)
        del self.least_certain[LEAST_CERTAIN_KEPT:]
