"""Which waiting call goes to which replica next. Rules only: no lock, and time is an argument."""

from collections import OrderedDict
from collections.abc import Iterator

from seatgate.admission.model import Model
from seatgate.backend.fleet import FleetState
from seatgate.backend.replica import Replica
from seatgate.config import Settings
from seatgate.scheduling.capacity import Capacity
from seatgate.scheduling.fair_queue import FairQueue
from seatgate.scheduling.jobs import Attempt, Job
from seatgate.scheduling.load import BusyClock, Load
from seatgate.scheduling.retries import candidates

REMEMBERED_STATES = 4096
CACHE_MATTERS_TOKENS = 1000  # a shorter call takes about as long whether or not it is cached
WORTH_OF_A_WARM_CACHE = 0.25  # how much fuller a replica may be, if it has read the state before


class Schedule:
    def __init__(self, settings: Settings) -> None:
        self.queue: FairQueue[Job] = FairQueue()
        self.queued_tokens = 0
        self.loads: dict[Replica, Load] = {}
        self.busy = BusyClock()
        self._settings = settings
        self._last_reader: OrderedDict[int, Replica] = OrderedDict()  # by a state's hash

    def load(self, replica: Replica) -> Load:
        if replica not in self.loads:
            self.loads[replica] = Load(Capacity(self._settings))
        return self.loads[replica]

    def attempts(self) -> list[Attempt]:
        return [attempt for load in self.loads.values() for attempt in load.attempts]

    def keep_only(self, replicas: tuple[Replica, ...]) -> None:
        for replica, load in list(self.loads.items()):
            if replica not in replicas and not load.attempts:
                del self.loads[replica]

    def add(self, job: Job, *, first: bool = False) -> None:
        self.queue.push(job.key, job, first=first)
        self.queued_tokens += job.tokens

    def remove(self, job: Job) -> None:
        self.queue.remove(job.key, job)
        self.queued_tokens -= job.tokens

    def grants(self, fleet: FleetState, now: float) -> Iterator[Attempt]:
        """Start every job that may start."""
        while self.queue:
            grant = self._next(fleet, now)
            if grant is None:
                return
            yield self._start(*grant, fleet, now)

    def release(self, attempt: Attempt, now: float, *, answered: bool) -> None:
        load = self.load(attempt.replica)
        load.release(attempt, now, answered=answered)
        self.busy.count(-1, now)
        attempt.replica.busy = bool(load.attempts)
        attempt.job.attempt = None

    def _next(self, fleet: FleetState, now: float) -> tuple[Job, Replica] | None:
        # Nobody overtakes a job on a replica that it waits for, or small calls would starve it.
        taken: set[Replica] = set()
        full_models: set[Model] = set()
        for line in self.queue.lines():
            for job in line:
                if not job.submissions:  # it only keeps its place for a retry
                    continue
                if full_models and not job.failed_on and job.model in full_models:
                    if full_models.issuperset(fleet.models.values()):
                        break  # the retries, which may go elsewhere, are at the line's front
                    continue
                wanted = [each for each in self._punctual(job, fleet) if each not in taken]
                allowed = [
                    each for each in wanted if not self.load(each).long_calls.must_wait(job, now)
                ]
                fitting = [
                    each for each in allowed if self.load(each).capacity.fits(job.call, job.key)
                ]
                if fitting:
                    return job, self._choose(job, fitting)
                taken.update(allowed)
                if allowed != wanted:
                    break  # its key gives way for a while, and holds up no other
                if not job.failed_on:
                    full_models.add(job.model)
        return None

    def _punctual(self, job: Job, fleet: FleetState) -> list[Replica]:
        """A late replica may be freezing. Feeding it would leave the sound ones without work."""
        replicas = candidates(job, fleet)
        return [each for each in replicas if not self.load(each).late] or replicas

    def _choose(self, job: Job, fitting: list[Replica]) -> Replica:
        if len(fitting) == 1:
            return fitting[0]
        if job.siblings.replica in fitting:
            return job.siblings.replica
        fullness = {replica: self.load(replica).capacity.fullness for replica in fitting}
        idlest = min(fitting, key=fullness.__getitem__)
        warm = self._last_reader.get(hash(job.call.state_json))
        if warm in fitting and fullness[warm] - fullness[idlest] <= WORTH_OF_A_WARM_CACHE:
            return warm
        return idlest

    def _start(self, job: Job, replica: Replica, fleet: FleetState, now: float) -> Attempt:
        self.queue.serve(job.key, job, job.cost / job.weight)
        self.queued_tokens -= job.tokens
        load = self.load(replica)
        state = hash(job.call.state_json)
        attempt = Attempt(
            job,
            replica,
            fleet.shim_connections[replica],
            replica.health.returns,
            load.priority(job),
            started=now,
            load=load.tokens + job.tokens,
            cached=job.tokens > CACHE_MATTERS_TOKENS and self._last_reader.get(state) is replica,
        )
        load.add(attempt, now)
        self.busy.count(1, now)
        replica.busy = True
        job.attempt = attempt
        job.replica = replica
        job.siblings.replica = replica
        if job.started is None:
            job.started = now
        self._remember_reader(state, replica)
        return attempt

    def _remember_reader(self, state: int, replica: Replica) -> None:
        self._last_reader[state] = replica
        self._last_reader.move_to_end(state)
        if len(self._last_reader) > REMEMBERED_STATES:
            self._last_reader.popitem(last=False)
