"""One run of `judge`, step by step.

1. The gateway checks the rubric and names its model's revision.
2. The records are read into the worklist. Those that lack an answer become tasks.
3. The tasks are asked, and each reply goes into the store at once.
4. The table is written from the store.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from seatgate.client.judge import output
from seatgate.client.judge.asker import Asker, check_rubric, check_thresholds
from seatgate.client.judge.output import Row, Table
from seatgate.client.judge.records import RecordReader, Selection
from seatgate.client.judge.rubric import Rubric, read_rubric
from seatgate.client.judge.store import Store
from seatgate.client.judge.summary import Summary
from seatgate.client.judge.worklist import Listed, Worklist
from seatgate.client.remote import Remote
from seatgate.client.runner import Progress, Runner
from seatgate.errors import SetupError

INTERRUPT_SECONDS = 5.0  # how long Ctrl-C waits for answers that are already being paid for


@dataclass(frozen=True)
class Plan:
    records: Path
    rubric: Path
    output: Path | None  # only a dry run may have none
    store: Path | None
    selection: Selection
    concurrency: int
    both_orders: bool
    dry_run: bool


@contextmanager
def open_job(remote: Remote, plan: Plan, progress: Progress) -> Iterator["Job"]:
    """A job whose input is checked and read. The model has not been asked anything yet."""
    _check_paths(plan)
    try:
        with ExitStack() as resources:
            yield Job(remote, plan, progress, resources)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SetupError(
            f"cannot write {plan.output}: {error.strerror}", "check the path, permissions and space"
        ) from None
    except sqlite3.Error as error:
        raise SetupError(
            f"cannot use {plan.store or 'a temporary file'}: {error}",
            "check that file, its folder's permissions, and the space there and in TMPDIR",
        ) from None


class Job:
    def __init__(
        self, remote: Remote, plan: Plan, progress: Progress, resources: ExitStack
    ) -> None:
        self._plan = plan
        self._progress = progress
        self.tokens = 0  # paid in this run or, in a dry run, still to pay

        document = read_rubric(plan.rubric)
        self._runner = resources.enter_context(Runner(remote, plan.concurrency, progress))
        self.revision = check_rubric(self._runner.sender, plan.rubric, document)
        self._rubric = Rubric(document, both_orders=plan.both_orders)
        check_thresholds(remote, self._rubric)

        store_path = plan.store
        if plan.dry_run and store_path and not store_path.exists():
            store_path = None
        self._store = resources.enter_context(closing(Store(store_path, self._rubric.prompts)))
        if plan.output:
            self._table(plan.output).check_replaceable(self._store)

        self._worklist = resources.enter_context(closing(Worklist()))
        self._read_records()

    def ask(self) -> None:
        asker = Asker(
            self._runner.sender,
            self._rubric,
            self._store,
            self.revision,
            dry_run=self._plan.dry_run,
        )
        self._progress.start(self._worklist.task_count, 0)
        try:
            for digest, tokens, problem in self._runner.map(asker.ask, self._worklist.tasks()):
                self.tokens += tokens
                if problem:
                    self._worklist.add_problem(digest, problem)
                self._progress.advance()
        except KeyboardInterrupt:
            self._runner.finish(INTERRUPT_SECONDS)
            raise
        except SetupError:
            self._runner.finish(None)
            raise

    def problems(self) -> Iterator[Listed]:
        return (record for record in self._worklist.records() if record.problem)

    def write_table(self, path: Path) -> Summary:
        summary = Summary(self._rubric.questions, self._store.revision_before(self.revision))
        self._table(path).write(self._rows(summary), self._store)
        return summary

    def _table(self, path: Path) -> Table:
        return Table(path, self._rubric.questions, self._plan.selection.keep, self.revision)

    def _read_records(self) -> None:
        reader = RecordReader(self._plan.records, self._plan.selection)
        stored_count = 0
        missing_count = 0
        for record in reader:
            self._worklist.add(record)
            if record.problem:
                continue
            missing = self._store.missing(self.revision, record.digest)
            missing_count += len(missing)
            stored_count += len(self._rubric.prompts) - len(missing)
            if missing:
                self._worklist.add_task(record)
        for line in reader.description():
            self._progress.say(line)
        self._progress.say(
            f"answers of revision {self.revision}: "
            f"{stored_count:,} stored, {missing_count:,} to ask"
        )

    def _rows(self, summary: Summary) -> Iterator[Row]:
        questions = self._rubric.questions
        for record in self._worklist.records():
            stored = self._store.answers(self.revision, record.digest)
            answers = [question.answer(stored.probabilities) for question in questions]
            row = Row(record, answers, stored.tokens)
            summary.add(row)
            if summary.earlier_revision:
                earlier = self._store.answers(summary.earlier_revision, record.digest)
                summary.compare(answers, [each.answer(earlier.probabilities) for each in questions])
            yield row


def _check_paths(plan: Plan) -> None:
    if plan.output and plan.output.suffix.lower() not in output.SUFFIXES:
        raise SetupError(
            f"the ending of {plan.output} names no format", "end --output in .csv or .jsonl"
        )
    for path in (plan.output, plan.store):
        if path is None:
            continue
        real_path = Path(os.path.realpath(path))
        if real_path.is_relative_to(os.path.realpath(plan.records)):
            raise SetupError(
                f"{path} would replace or join the records", "choose a path outside them"
            )
        if not real_path.parent.is_dir():
            raise SetupError(f"the folder of {path} does not exist", "create it first")
