"""What passes for a GPU: a thread that runs the scheduler's steps, and lets them take time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shim_stub.costs import Costs
from shim_stub.metrics import Metrics
from shim_stub.scheduler import Prompt, Scheduler, Step
from shim_stub.server import POLL_SECONDS


@dataclass
class _Waiter:
    arrival: float = field(default_factory=time.monotonic)
    read: threading.Event = field(default_factory=threading.Event)


class Engine:
    """Every cost is multiplied by `time_scale`, which may be changed while the engine runs.

    `steps` and `computed_tokens` count all work. The metrics, like vLLM's, miss the steps that
    ended no prompt and the tokens of aborted prompts.
    """

    def __init__(
        self, scheduler: Scheduler, metrics: Metrics, costs: Costs, time_scale: float
    ) -> None:
        self.scheduler = scheduler
        self.time_scale = time_scale
        self.steps = 0
        self.computed_tokens = 0
        self._metrics = metrics
        self._costs = costs
        self._changed = threading.Condition()
        self._waiters: dict[Prompt, _Waiter] = {}
        self._paused = False
        self._stopped = threading.Event()
        self._server_free_at = 0.0
        self._gpu_free_at = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        if not self._thread.is_alive():
            self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopped.set()
            self._changed.notify()

    def pause(self) -> None:
        """Starts no more steps, as a frozen GPU would. Prompts still arrive, wait and leave."""
        with self._changed:
            self._paused = True

    def resume(self) -> None:
        with self._changed:
            self._paused = False
            self._changed.notify()

    def step(self) -> Step:
        """Runs one step of a paused engine, in no time."""
        with self._changed:
            step = self._plan_locked()
            self._finish_locked(step)
        return step

    def gauges(self) -> dict[str, float]:
        with self._changed:
            running = len(self.scheduler.running)
            waiting = len(self.scheduler.waiting)
        return {
            "num_requests_running": running,
            "num_requests_waiting": waiting,
            # Each place stands for a share of the cache, so that a scaling rule sees it fill.
            "kv_cache_usage_perc": running / self.scheduler.capacity,
        }

    def occupy_server(self, arrival: float, tokenized: int) -> None:
        """Waits for the API server's turn and for its work on a request that came at `arrival`."""
        seconds = self._costs.request + tokenized * self._costs.tokenized_token
        if not seconds:
            return
        with self._changed:
            done_at = max(self._server_free_at, arrival) + seconds * self.time_scale
            self._server_free_at = done_at
        self._sleep_until(done_at)

    @contextmanager
    def reading(
        self, prompts: list[Prompt], raise_if_abandoned: Callable[[], None]
    ) -> Iterator[None]:
        """Enters once all the prompts are read. They keep their places until the block ends."""
        waiters = {prompt: _Waiter() for prompt in prompts}
        with self._changed:
            self._waiters.update(waiters)
            for prompt in prompts:
                self.scheduler.add(prompt)
            self._changed.notify()
        try:
            for prompt, waiter in waiters.items():
                while not waiter.read.wait(POLL_SECONDS * max(1, self.time_scale)):
                    raise_if_abandoned()
                # A list may hold more prompts than the engine has places.
                if prompt is not prompts[-1]:
                    self._remove(prompt)
            yield
        finally:
            for prompt in prompts:
                self._remove(prompt)

    def _remove(self, prompt: Prompt) -> None:
        with self._changed:
            if self._waiters.pop(prompt, None):
                self.scheduler.remove(prompt)
                self._changed.notify()

    def _run(self) -> None:
        """Like vLLM, launches the next step before it hands out the results of the last one."""
        last = Step()
        last_done_at = 0.0
        while True:
            with self._changed:
                if self._stopped.is_set():
                    return
                step = Step() if self._paused else self._plan_locked()
                if not step.tokens and not last.tokens:
                    self._changed.wait()
                    continue
            done_at = self._launch(step) if step.tokens else 0.0
            self._sleep_until(last_done_at)
            with self._changed:
                self._finish_locked(last)
            last = step
            last_done_at = done_at

    def _launch(self, step: Step) -> float:
        """Takes the host's time for a step, and returns when the GPU will be done with it."""
        now = time.monotonic()
        gpu_seconds = self._costs.on_gpu(step) * self.time_scale
        self._gpu_free_at = max(self._gpu_free_at, now) + gpu_seconds
        self._sleep_until(now + self._costs.on_host(step) * self.time_scale)
        return self._gpu_free_at

    def _plan_locked(self) -> Step:
        step = self.scheduler.step()
        if step.tokens:
            self.steps += 1
            self.computed_tokens += step.tokens
        for prompt in step.started:
            waited = time.monotonic() - self._waiters[prompt].arrival
            self._metrics.observe("request_queue_time_seconds", waited)
        return step

    def _finish_locked(self, step: Step) -> None:
        wanted = [prompt for prompt in step.finished if prompt in self._waiters]
        if not wanted:
            return
        prompt_tokens = sum(len(prompt.ids) for prompt in wanted)
        cached = sum(prompt.cached for prompt in wanted)
        self._metrics.add("prompt_tokens_total", prompt_tokens)
        self._metrics.add("prompt_tokens_cached_total", cached)
        self._metrics.add("prefix_cache_queries_total", prompt_tokens)
        self._metrics.add("prefix_cache_hits_total", cached)
        self._metrics.observe("iteration_tokens_total", prompt_tokens - cached + len(wanted))
        for prompt in wanted:
            self._waiters[prompt].read.set()

    def _sleep_until(self, moment: float) -> None:
        seconds = moment - time.monotonic()
        if seconds > 0:
            self._stopped.wait(seconds)
