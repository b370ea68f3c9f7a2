"""What passes for a GPU: a finite number of slots, a queue for them, and tokens that take time."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shim_stub.metrics import Metrics
from shim_stub.server import POLL_SECONDS


@dataclass
class Engine:
    metrics: Metrics
    capacity: int
    prefill_seconds: float
    seconds_per_token: float
    tpot_seconds: float
    _running: set[threading.Event] = field(default_factory=set)
    _waiting: deque[threading.Event] = field(default_factory=deque)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def generate(
        self, prompt_tokens: int, new_tokens: int, raise_if_abandoned: Callable[[], None]
    ) -> Generator[int, None, None]:
        """Yields each token's position when it is ready. A client that leaves loses its place."""
        arrival = time.monotonic()
        with self._slot(raise_if_abandoned):
            self.metrics.observe("request_queue_time_seconds", time.monotonic() - arrival)
            previous = _work(
                self.prefill_seconds + self.seconds_per_token * prompt_tokens, raise_if_abandoned
            )
            self.metrics.observe("time_to_first_token_seconds", previous - arrival)
            self.metrics.add("prompt_tokens_total", prompt_tokens)
            for position in range(new_tokens):
                if position:
                    now = _work(self.tpot_seconds, raise_if_abandoned)
                    self.metrics.observe("inter_token_latency_seconds", now - previous)
                    previous = now
                self.metrics.add("generation_tokens_total")
                yield position
            self.metrics.observe("e2e_request_latency_seconds", previous - arrival)
            self.metrics.add("request_success_total")

    def exposition(self) -> str:
        with self._lock:
            running, waiting = len(self._running), len(self._waiting)
        # Each slot stands for a share of the cache, so that a scaling rule sees it fill.
        return self.metrics.exposition(
            num_requests_running=running,
            num_requests_waiting=waiting,
            kv_cache_usage_perc=running / self.capacity,
        )

    @contextmanager
    def _slot(self, raise_if_abandoned: Callable[[], None]) -> Iterator[None]:
        turn = threading.Event()
        with self._lock:
            self._waiting.append(turn)
            self._grant_locked()
        try:
            while not turn.wait(POLL_SECONDS):
                raise_if_abandoned()
            yield
        finally:
            with self._lock:
                (self._running if turn.is_set() else self._waiting).remove(turn)
                self._grant_locked()

    def _grant_locked(self) -> None:
        if self._waiting and len(self._running) < self.capacity:
            turn = self._waiting.popleft()
            self._running.add(turn)
            turn.set()


def _work(seconds: float, raise_if_abandoned: Callable[[], None]) -> float:
    """Lets the time pass, and returns the clock's reading at its end."""
    end = time.monotonic() + seconds
    while (now := time.monotonic()) < end:
        time.sleep(min(end - now, POLL_SECONDS))
        raise_if_abandoned()
    return now
