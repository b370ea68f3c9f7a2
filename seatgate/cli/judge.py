"""`judge`: a rubric's questions about many records, as a table and a short summary."""

import argparse
from contextlib import closing
from pathlib import Path

from seatgate.cli.connect import (
    DEFAULT_CONCURRENCY,
    EXIT_STATUSES,
    add_concurrency_option,
    add_remote_options,
    connect,
)
from seatgate.cli.table import table
from seatgate.cli.terminal import ProgressLine, bars, printable, show
from seatgate.client.judge.job import Job, Plan, open_job
from seatgate.client.judge.records import Selection
from seatgate.client.judge.summary import Doubt, QuestionTally, Summary
from seatgate.client.judge.worklist import Listed
from seatgate.errors import SetupError

MAX_BARS = 10  # for one question


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "records",
        type=Path,
        metavar="RECORDS",
        help="a .csv, .tsv, .jsonl or .json file, or a folder of text and image files",
    )
    parser.add_argument(
        "--rubric", type=Path, required=True, metavar="FILE", help="the questions: .json or .toml"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="the table: .csv or .jsonl")
    parser.add_argument(
        "--store",
        type=Path,
        metavar="FILE",
        help="where answers are kept (default: beside the table, as NAME.answers.sqlite)",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="ask the model nothing; report the tokens to pay and the records that will not fit",
    )
    parser.add_argument(
        "--both-orders",
        action="store_true",
        help="also ask each choice with its options reversed, and average the two answers",
    )
    add_concurrency_option(parser)
    columns = parser.add_argument_group("columns, or the fields of JSON records")
    columns.add_argument(
        "--id", metavar="COLUMN", help="the id (default: `id`, else the file name or row number)"
    )
    repeatable = {
        "--state": "the model reads only these (default: all that have no other use)",
        "--keep": "copied to the table and hidden from the model, as for a known label",
        "--image": "holds the path of an image for the model to see",
    }
    for flag, meaning in repeatable.items():
        columns.add_argument(
            flag, action="append", default=[], metavar="COLUMN", help=f"{meaning}; repeatable"
        )
    add_remote_options(parser)
    parser.epilog = EXIT_STATUSES


def run(args: argparse.Namespace) -> int:
    plan = _plan(args)
    with closing(ProgressLine()) as progress, open_job(connect(args), plan, progress) as job:
        try:
            job.ask()
        except (SetupError, KeyboardInterrupt):
            if not plan.dry_run:
                progress.say(f"stopped: the answers so far are in {plan.store}, for the next run")
            raise
        progress.close()
        if plan.dry_run:
            return _report_dry_run(job)
        summary = job.write_table(args.output)
    show(_summary_lines(summary))
    outcomes = summary.outcomes
    show(
        [
            f"{outcomes['answered']:,} answered, {outcomes['refused']:,} refused, "
            f"{outcomes['failed']:,} failed; {job.tokens:,} tokens paid; wrote {plan.output}"
        ]
    )
    return 1 if summary.problems else 0


def _plan(args: argparse.Namespace) -> Plan:
    if args.output is None and not args.dry_run:
        raise SetupError("the table needs a file", "add --output results.csv")
    store = args.store
    if store is None and args.output:
        store = args.output.parent / f"{args.output.stem}.answers.sqlite"
    return Plan(
        records=args.records,
        rubric=args.rubric,
        output=args.output,
        store=store,
        selection=Selection(args.id, args.state, args.keep, args.image),
        concurrency=args.concurrency or DEFAULT_CONCURRENCY,
        both_orders=args.both_orders,
        dry_run=args.dry_run,
    )


def _report_dry_run(job: Job) -> int:
    problem_count = 0
    for record in job.problems():
        problem_count += 1
        show([_problem_line(record)])
    show(["counting is charged to the key at a tenth of what it counts"])
    show([f"dry run: {job.tokens:,} tokens to pay; {problem_count:,} cannot be answered"])
    return 1 if problem_count else 0


def _summary_lines(summary: Summary) -> list[str]:
    lines = []
    for tally in summary.tallies:
        if any(tally.wins):
            lines += [*_question_lines(tally, summary.earlier_revision), ""]
    if summary.least_certain:
        rows = [_doubt_cells(doubt) for doubt in summary.least_certain]
        lines += ["least certain", *(f"  {line}" for line in table(rows).split("\n")), ""]
    if summary.problems:
        lines += ["not answered", *(f"  {_problem_line(record)}" for record in summary.problems)]
        unlisted = summary.outcomes["refused"] + summary.outcomes["failed"] - len(summary.problems)
        if unlisted:
            lines.append(f"  and {unlisted:,} more, in the table")
        if summary.outcomes["failed"]:
            lines.append("  a failure may pass: the same command asks only those records again")
        lines.append("")
    return lines


def _question_lines(tally: QuestionTally, earlier_revision: str | None) -> list[str]:
    question = tally.question
    total = sum(tally.wins)
    labels = list(question.prompt.options)
    if question.is_score:
        levels = question.prompt.question["criteria"]
        labels = [f"{number}: {text}" for number, text in enumerate(levels)]
    counts = list(zip(labels, tally.wins, strict=True))
    if len(counts) > MAX_BARS:
        counts = sorted(counts, key=lambda pair: pair[1], reverse=True)[:MAX_BARS]
    lines = [question.id, *bars({f"{label} ({wins:,})": wins / total for label, wins in counts})]
    if len(labels) > MAX_BARS:
        lines.append(f"  and {len(labels) - MAX_BARS} rarer options")
    if question.reversed_prompt:
        lines.append(
            f"  the winner flips with the options' order in {tally.flipped:,} of {total:,}"
        )
    if tally.compared:
        lines.append(
            f"  {tally.changed:,} of {tally.compared:,} changed since revision {earlier_revision}"
        )
    return lines


def _doubt_cells(doubt: Doubt) -> list[str]:
    options = " or ".join(f"{option} ({share:.1%})" for share, option in doubt.options)
    return [printable(cell) for cell in (doubt.record_id, doubt.question_id, options)]


def _problem_line(record: Listed) -> str:
    assert record.problem
    return f"{record.id}: {record.problem.message}"
