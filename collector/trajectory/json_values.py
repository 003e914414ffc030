"""One step of a JSON field: any plain value as strict JSON, and back as an equal value.

What JSON lacks is an object with one of these keys:

    {"$tuple": [1, 2], "names": ["x", "y"]}     `names` only for a named tuple
    {"$bytes": "AP8="}                          in base64
    {"$float": "nan"}                           or "inf", or "-inf"
    {"$array": "uint8", "shape": [2], "values": [0, 1]}     see `pack_array`; a complex number too
    {"$dict": [[1, "a"]]}                       if a key is not text, or is one of these five
"""

import json
import math
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

import numpy as np

from collector.errors import DamagedData
from collector.trajectory.dtypes import BY_NAME, Array, DType, name_of
from collector.trajectory.tree import FieldPath, named_tuple, names_of
from collector.trajectory.values import invalid, plain_copy

EMPTY_LIST = b"[]"

_TAGS = frozenset(("$tuple", "$bytes", "$float", "$array", "$dict"))
_AS_THEY_ARE = frozenset((type(None), bool, int, str))
_MOST_LISTED = 1 << 16  # elements; past this nobody reads them by eye, and lists are slow
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def pack_json(path: FieldPath, value: Any) -> bytes:
    """Raises `InvalidValue`."""
    tagged = _tagged(plain_copy(path, value))
    try:
        return _encode(tagged).encode()
    except UnicodeEncodeError:
        raise invalid(path, "holds text that is not valid Unicode") from None
    except ValueError:
        raise invalid(path, "holds an integer of thousands of digits") from None


def unpack_json(data: bytes) -> Any:
    """Raises `DamagedData`."""
    try:
        return _decode(data.decode())
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise DamagedData(f"a JSON value does not decode ({error!r:.100})") from None


def _tagged(value: Any) -> Any:
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, dict):
        if set(map(type, value)) <= {str} and _TAGS.isdisjoint(value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"$dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return list(map(_tagged, value))
    if isinstance(value, tuple):
        names = names_of(value)
        return {"$tuple": list(map(_tagged, value)), **({"names": names} if names else {})}
    if isinstance(value, bytes):
        return {"$bytes": b64encode(value).decode()}
    if isinstance(value, np.generic):
        return _tagged(value.item())
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    array = np.asarray(value)
    return {"$array": name_of(array.dtype), **pack_array(array)}


def _untagged(entry: dict[str, Any]) -> Any:
    if _TAGS.isdisjoint(entry):
        return entry
    if "$tuple" in entry:
        return named_tuple(entry.get("names", ()), entry["$tuple"])
    if "$bytes" in entry:
        return b64decode(entry["$bytes"], validate=True)
    if "$float" in entry:
        return float(entry["$float"])
    if "$array" in entry:
        return unpack_values(entry, BY_NAME[entry["$array"]]).reshape(entry["shape"])[()]
    return dict(entry["$dict"])


_decode = json.JSONDecoder(object_hook=_untagged).decode


def pack_array(array: Array) -> dict[str, Any]:
    """Its numbers as lists. If it is large, or JSON cannot hold it bit for bit, as base64."""
    if not array.size:
        return {"shape": array.shape, "values": []}
    if array.size <= _MOST_LISTED and array.dtype.kind != "c":
        with np.errstate(invalid="ignore"):
            plain = array if array.dtype.kind in "biu" else array.astype(np.float64)
        if np.isfinite(plain).all():
            return {"shape": array.shape, "values": plain.tolist()}
    return {"shape": array.shape, "base64": b64encode(array.tobytes()).decode()}


def unpack_values(entry: Mapping[str, Any], dtype: DType) -> Array:
    """The values that `pack_array` was given, which may yet need their shape."""
    if "base64" in entry:
        return np.frombuffer(bytearray(b64decode(entry["base64"])), dtype)
    values: Array = np.array(entry["values"], dtype)
    if dtype.kind in "iu" and values.tolist() != entry["values"]:  # numpy 1 wraps them round
        raise OverflowError(f"an array has numbers that {dtype} cannot hold")
    return values
