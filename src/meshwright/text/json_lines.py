"""Records as lines of JSON."""

import json
import math
from typing import Any


def json_line(record: Any) -> str:
    """JSON has no NaN or infinity, so these become null."""
    return json.dumps(_finite(record))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
