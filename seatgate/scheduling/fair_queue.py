"""Start-time fair queueing. No lock, clock or socket: its owner supplies those.

Each key has a line, and a count of the cost that it was served, over its weight. The waiting key
with the lowest count goes next. A key that returns from idleness starts at the count of the latest
dispatch, or of a key that still waits with less, so idling earns nothing and costs nothing.
"""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    def __init__(self) -> None:
        self._lines: dict[str, deque[Item]] = {}
        self._served: dict[str, float] = {}
        self._latest = 0.0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        for line in self.lines():
            yield from line

    def push(self, key: str, item: Item, *, first: bool = False) -> None:
        if not self._lines:  # nobody was kept waiting, so nobody owes anything
            self._served.clear()
        if key not in self._lines:
            front = min([self._latest, *(self._served[waiting] for waiting in self._lines)])
            self._served[key] = max(self._served.get(key, 0.0), front)
            self._lines[key] = deque()
        if first:
            self._lines[key].appendleft(item)
        else:
            self._lines[key].append(item)
        self._length += 1

    def lines(self) -> list[deque[Item]]:
        """The most deserving first. In a tie the shorter line wins."""
        if len(self._lines) == 1:
            return list(self._lines.values())
        keys = sorted(self._lines, key=lambda key: (self._served[key], len(self._lines[key])))
        return [self._lines[key] for key in keys]

    def serve(self, key: str, item: Item, cost_over_weight: float) -> None:
        """Take an item from a key's line, and count its cost."""
        self._latest = max(self._latest, self._served[key])
        self._served[key] += cost_over_weight
        self.remove(key, item)

    def remove(self, key: str, item: Item) -> None:
        self._lines[key].remove(item)
        self._length -= 1
        if not self._lines[key]:
            del self._lines[key]

    def depths(self) -> dict[str, int]:
        return {key: len(line) for key, line in self._lines.items()}
