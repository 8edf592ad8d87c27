"""What `patch` leaves on a module whose config it switched."""

from typing import NamedTuple

from transformers import PreTrainedConfig

NAME = "attune"
SETTING = "_attune_attention"  # the attribute that holds a module's Setting


class Origin(NamedTuple):
    """Where one of a model's private configs came from."""

    private: PreTrainedConfig
    original: PreTrainedConfig
    stock: str | None


class Setting(NamedTuple):
    """Kept on modules, not on the config, because a config's attributes are saved with the checkpoint."""

    backend: str | None
    stock: str | None  # the implementation that was replaced
    origins: tuple[Origin, ...]
