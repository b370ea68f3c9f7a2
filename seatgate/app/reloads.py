"""What a running gateway reads again."""

from seatgate.app.services import Services


def reload_keys(services: Services, *, force: bool = False) -> None:
    keyring = services.keyring
    if not keyring.reload(force=force):
        return
    if keyring.problem:
        services.log.notify("error", "keys_not_reloaded", {"message": str(keyring.problem)})
    else:
        services.quotas.keep_only(set(keyring.keys))
        services.log.notify("info", "keys_reloaded", {"keys": len(keyring.keys)})
