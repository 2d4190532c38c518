"""Schemathesis's hook. Random bytes are never an image, so most requests get a real one and reach the index."""

import zlib

import schemathesis

from tests.serving import jpeg


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and "image" in case.body and (number := zlib.crc32(repr(case.body).encode()) % 8):
        case.body["image"] = jpeg(number)
