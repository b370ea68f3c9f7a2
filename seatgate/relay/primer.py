"""Sending primers to one vLLM. forks.py says what they are and when they pay."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from seatgate.admission.call import Call, Prompts
from seatgate.backend.replica import Replica
from seatgate.relay.flights import Flights
from seatgate.relay.forks import Fork, find_rounds, worth_priming
from seatgate.relay.priority import read_prompts
from seatgate.relay.waiting import wait_for
from seatgate.web.client import Cancel, Cancelled, TransportError

# A busy vLLM keeps a saved state about this long. A wrong guess costs speed, never an answer.
REMEMBER_SECONDS = 10.0
REMEMBERED_FORKS = 4096


@dataclass(eq=False)
class _Round:
    """Forks whose states one call has vLLM save: by primers, or else by its own questions."""

    forks: list[Fork]
    priority: int
    began: float
    over: threading.Event = field(default_factory=threading.Event)


class Primer:
    def __init__(self, replica: Replica, flights: Flights, seconds: float) -> None:
        """`seconds` is how long a round may take before the call goes on without it."""
        self._replica = replica
        self._flights = flights
        self._seconds = seconds
        self._lock = threading.Lock()
        self._rounds: OrderedDict[int, _Round] = OrderedDict()  # by fork, the oldest first
        self.sent = 0
        self.failed = 0

    def prime(self, call: Call, priority: int, cancel: Cancel) -> None:
        """Return when the call's questions may go. Raises nothing but Cancelled."""
        block = self._replica.engine.block_tokens
        prompts = call.prompts
        if block is None or prompts is None or call.two_way or call.size.largest <= block:
            return
        tails = [prompts.tails[tail] for tail in call.tails]
        found = find_rounds(len(prompts.head_ids), tails, block)
        theirs, ours, saved_tokens = self._claim(prompts, found, priority)
        work = call.size.work - saved_tokens
        other_calls = sum(1 for each in self._flights.calls() if each.prompts is not prompts)
        chosen = len(worth_priming([each.forks for each in ours], work, other_calls))
        for skipped in ours[chosen:]:
            skipped.over.set()
        try:
            for other in theirs:
                if other.priority <= priority:  # never wait for a call that vLLM serves after us
                    wait_for(other.over, cancel)
            for each in ours[:chosen]:
                self._send(prompts, each, cancel)
                each.over.set()
        except Cancelled:
            self._forget(ours)
            raise
        except TransportError:
            self.failed += 1
        finally:
            for each in ours:
                each.over.set()

    def _claim(
        self, prompts: Prompts, found: list[list[Fork]], priority: int
    ) -> tuple[set[_Round], list[_Round], int]:
        """The rounds that earlier calls see to, those left to this one, and the tokens spared."""
        now = time.monotonic()
        theirs = set()
        ours = []
        saved_tokens = 0
        with self._lock:
            self._expire_locked(now)
            for forks in found:
                new = _Round([], priority, now)
                for fork in forks:
                    owner = self._rounds.setdefault(_identity(prompts, fork), new)
                    if owner is new:
                        new.forks.append(fork)
                    else:
                        theirs.add(owner)
                        saved_tokens = max(saved_tokens, fork.tokens)
                if new.forks:
                    ours.append(new)
        return theirs, ours, saved_tokens

    def _expire_locked(self, now: float) -> None:
        while self._rounds:
            oldest = next(iter(self._rounds.values()))
            if len(self._rounds) < REMEMBERED_FORKS and now - oldest.began < REMEMBER_SECONDS:
                return
            self._rounds.popitem(last=False)

    def _forget(self, rounds: list[_Round]) -> None:
        with self._lock:
            for key in [key for key, owner in self._rounds.items() if owner in rounds]:
                del self._rounds[key]

    def _send(self, prompts: Prompts, round_: _Round, cancel: Cancel) -> None:
        # vLLM keeps the state before a prompt's last token, so a primer runs one past its blocks.
        primers = [[*prompts.head_ids, *fork.tail][: fork.tokens + 1] for fork in round_.forks]
        replica = self._replica
        self.sent += len(primers)
        read_prompts(replica.vllm, replica.model, primers, round_.priority, self._seconds, cancel)


def _identity(prompts: Prompts, fork: Fork) -> int:
    inside_tail = max(0, fork.tokens - len(prompts.head_ids))
    return hash((prompts.state_json, fork.tokens, *fork.tail[:inside_tail]))
