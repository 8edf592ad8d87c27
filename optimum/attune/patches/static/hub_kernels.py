"""transformers picks its Hub kernels anew whenever a model changes mode, and `kernels` refuses a Gaudi's name."""

from typing import Any

from ..._pickles import stored_as
from ..state import Wrapper

METHOD = "set_use_kernels"


@stored_as("hub kernels")
def where_there_are_kernels(pick: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return pick(model, *args, **kwargs)
    except ValueError as error:
        if not str(error).startswith("Unsupported device type"):
            raise
    return None  # The Hub has none for this device, so there was nothing to pick.
