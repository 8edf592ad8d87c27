"""The base of both configs."""

from typing import Any

from transformers import PreTrainedConfig


class RecurrentConfig(PreTrainedConfig):
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("auto_map", None)  # It names code that is neither run nor saved with the model.
        super().__post_init__(**kwargs)

    def _check(self) -> None:
        """Refuse what the model cannot compute. It runs late, so that `from_pretrained` can override a file's value."""
        raise NotImplementedError

    def _require_counts(self, *names: str, optional: tuple[str, ...] = ()) -> None:
        for name in (*names, *optional):
            value = getattr(self, name)
            if not (value is None and name in optional) and (type(value) is not int or value < 1):
                raise ValueError(f"config.{name} must be a positive integer, got {value!r}")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 < value < float("inf"):
                raise ValueError(f"config.{name} must be a positive number, got {value!r}")

    def _require_one_of(self, **supported: tuple[Any, ...]) -> None:
        for name, choices in supported.items():
            if hasattr(self, name) and (value := getattr(self, name)) not in choices:
                raise ValueError(f"config.{name}={value!r} is not supported; use {' or '.join(map(repr, choices))}")
