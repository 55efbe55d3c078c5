from typing import Any


def may_replay(*_: Any) -> bool:
    return False


replayed: Any = None
