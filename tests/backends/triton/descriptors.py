"""Finds a fault of ptxas 12.8 to 13.0 in a Hopper kernel's machine code.

A matrix instruction's descriptor is a shared-memory address plus a constant that says how the tile is swizzled. Where
one address serves tiles of two widths, ptxas may add the second constant to a register that holds something else.
"""

import re

_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\d+ )?([\w.]+) (UR\d+), (.*?) ?;", re.MULTILINE)
_SWIZZLE = re.compile(r"(UR\d+), (?:0x40000040|-0x7fffffe0|-0x3ffffff0), URZ")


def broken_descriptors(sass):
    """The instructions that add a swizzle constant to an upper word that is not 0, as an address's is."""
    last_written, broken = {}, []
    for operation, target, operands in _INSTRUCTION.findall(sass):
        if operation == "UIADD3.X" and (found := _SWIZZLE.match(operands)):
            source = last_written.get(found[1], "")
            if source != "UMOV URZ" and not source.startswith("R2UR"):  # The latter comes from beyond this search.
                broken.append(f"{operation} {target}, {operands} after {source}")
        last_written[target] = f"{operation} {operands}"
    return broken
