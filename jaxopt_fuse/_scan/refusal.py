"""How a rewrite says no."""


class Refusal(Exception):
    """Some steps are left as they are. `code` is a stable name for the `reason`."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code
