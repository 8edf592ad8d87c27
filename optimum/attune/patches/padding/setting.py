"""What `patch` leaves on a base model and on its head."""

from typing import Any, NamedTuple

SETTING = "_attune_padding"  # the attribute that holds a module's Setting


class Setting(NamedTuple):
    parameters: tuple[str, ...]  # those of `forward` that can be given by position
    wanted: bool | None = None  # `skip_padding`
    alone: bool = False  # a base model that skips padding without word from a head
    reading: str | None = None  # a head's, from `families`

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """A call's arguments in a new dictionary; None if they are wrong, which `forward` will say best."""
        named = dict(zip(self.parameters, args, strict=False), **kwargs)
        return named if len(named) == len(args) + len(kwargs) else None
