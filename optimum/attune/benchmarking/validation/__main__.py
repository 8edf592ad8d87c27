"""`python -m optimum.attune.benchmarking.validation DEVICE FILE`: the process that `validate` starts."""

import sys
from pathlib import Path

import transformers

from ..inventory import absence, present_devices
from .file import save_validation
from .run import validate


def main(name: str, path: str) -> None:
    transformers.logging.set_verbosity_error()
    if (device := next((it for it in present_devices() if str(it) == name), None)) is None:
        sys.exit(absence(name))
    for parts in validate(device, lambda step: print(step, flush=True)):
        save_validation(parts, Path(path))


if __name__ == "__main__":
    main(*sys.argv[1:])
