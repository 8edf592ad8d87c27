"""Puts the data, the code and the charting library into one HTML file."""

import base64
import hashlib
import json
from pathlib import Path
from string import Template
from typing import Any


def _asset(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def render(data: dict[str, Any]) -> str:
    """The page. Its policy lets the browser run this one script, and fetch nothing."""
    script = f"/*\n{_asset('vendor/uPlot.LICENSE')}*/\n{_asset('vendor/uPlot.iife.min.js')}\n"
    script += f"(() => {{\n{_asset('page.js')}}})();"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'",
        style=_asset("vendor/uPlot.min.css") + _asset("page.css"),
        script=script,
        # Without a "<", no name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
