"""Turns errors into HTTP responses.

Such a response, a refusal, has a status and one message. The message never shows a path on the
server's disk.
"""

import logging
from collections.abc import Mapping, Sequence

from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException as AnyHTTPException

from .._console import printable
from .._errors import KSPDError, RequestError, is_out_of_memory
from .._index import NoSuchImageError

_LOGGER = logging.getLogger("kspd_retrieval")
_RETRY_SOON = {"Retry-After": "1"}


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    # The message may quote text from the request that is not valid Unicode.
    sendable = message.encode(errors="backslashreplace").decode()
    if status == 503:
        headers = _RETRY_SOON
    return JSONResponse({"detail": sendable}, status, headers)


def no_picture(id: str) -> HTTPException:
    message = f"The server cannot read the file of the image {id!r}. Put it back where it was."
    return HTTPException(404, message)


def _field_of(location: Sequence[str | int]) -> str:
    """Return the name of the field at a location of pydantic's, such as ("body", "k")."""
    return ".".join(part for part in location[1:] if isinstance(part, str)) or "The body"


def explain_errors(app: FastAPI) -> None:
    """Add the handlers that turn exceptions into refusals."""

    @app.exception_handler(AnyHTTPException)
    async def _refused(_: Request, error: AnyHTTPException) -> JSONResponse:
        return refusal(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def _malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        problems = [f"{_field_of(each['loc'])}: {each['msg']}." for each in error.errors()]
        return refusal(422, " ".join([*problems, "/docs shows what this route takes."]))

    @app.exception_handler(RequestError)
    async def _mistaken(_: Request, error: RequestError) -> JSONResponse:
        return refusal(404 if isinstance(error, NoSuchImageError) else 422, str(error))

    @app.exception_handler(KSPDError)
    async def _unavailable(_: Request, error: KSPDError) -> JSONResponse:
        # The error's message may name a file or an address, so it goes only to the log.
        _LOGGER.error(printable(str(error)))
        message = "The index is busy or cannot be reached. Try again. The server's log has the cause."
        return refusal(503, message)

    @app.exception_handler(MemoryError)
    @app.exception_handler(RuntimeError)
    async def _exhausted(_: Request, error: Exception) -> JSONResponse:
        if not is_out_of_memory(error):
            raise error
        _LOGGER.error("Memory ran out. Lower --max-queue or --max-megapixels.")
        return refusal(503, "The server is short of memory. Try again.")
