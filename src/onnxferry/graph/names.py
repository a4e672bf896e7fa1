"""Hands out names that are not yet taken."""

from collections.abc import Callable


class UniqueNames:
    """`taken` is kept up to date. It holds the `identity` of each name, under which two count as the same."""

    def __init__(
        self, taken: set[str] | None = None, separator: str = ".", identity: Callable[[str], str] = str, first: int = 2
    ) -> None:
        self._taken, self._separator, self._identity = set() if taken is None else taken, separator, identity
        self._first = first
        self._last_number: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        """The name, or else the name with the first free number from `first` on."""
        name = wanted
        while (key := self._identity(name)) in self._taken:
            self._last_number[wanted] = number = self._last_number.get(wanted, self._first - 1) + 1
            name = f"{wanted}{self._separator}{number}"
        self._taken.add(key)
        return name
