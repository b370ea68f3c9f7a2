"""What a request costs its key. It is decided and settled here, and nowhere else."""

from typing import Self

from seatgate.access.keyfile import Key
from seatgate.access.quota import Quotas
from seatgate.record import Record


class QuotaCharge:
    """Takes one request from the key's quota, and gives it back if no work was done for it."""

    def __init__(self, quotas: Quotas, key: Key, record: Record) -> None:
        self._quotas = quotas
        self._key = key
        self._record = record

    def __enter__(self) -> Self:
        self._quotas.spend(self._key.name, "requests", 1, self._key.rpm)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        reached_the_model = self._record.model_ms is not None
        over_the_cap = getattr(error, "reason", None) == "max_tokens_exceeded"
        if error and not reached_the_model and not over_the_cap:
            self._quotas.refund(self._key.name, "requests", 1)

    def hold(self, tokens: int) -> None:
        """Raises a Refusal if the key cannot afford them."""
        self._quotas.spend(self._key.name, "tokens", tokens, self._key.tpm)

    def release(self, tokens: int) -> None:
        """Give back tokens that were held for work that was never sent."""
        self._quotas.refund(self._key.name, "tokens", tokens)
