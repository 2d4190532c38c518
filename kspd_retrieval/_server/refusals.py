"""How the server says no: with a status, and one message that shows no path of its disk."""

import logging
from collections.abc import Mapping, Sequence

from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException as AnyHTTPException

from .._errors import KSPDError, RequestError, is_out_of_memory

_LOGGER = logging.getLogger("kspd_retrieval")
_COME_BACK = {"Retry-After": "1"}


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    sendable = message.encode(errors="backslashreplace").decode()  # It may quote text that is not Unicode.
    return JSONResponse({"detail": sendable}, status, _COME_BACK if status == 503 else headers)


def no_such_image(id: str) -> HTTPException:
    return HTTPException(404, f"No image has the id {id!r}. It may have been removed.")


def no_picture(id: str) -> HTTPException:
    return HTTPException(404, f"The server cannot read the file of the image {id!r}. Restore it where it was.")


def _field_of(location: Sequence[str | int]) -> str:
    return ".".join(part for part in location[1:] if isinstance(part, str)) or "The body"


def explain_errors(app: FastAPI) -> None:
    @app.exception_handler(AnyHTTPException)
    async def _refused(_: Request, error: AnyHTTPException) -> JSONResponse:
        return refusal(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def _malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        problems = [f"{_field_of(problem['loc'])}: {problem['msg']}." for problem in error.errors()]
        return refusal(422, " ".join([*problems, "/docs shows what this route takes."]))

    @app.exception_handler(RequestError)
    async def _mistaken(_: Request, error: RequestError) -> JSONResponse:
        return refusal(422, str(error))

    @app.exception_handler(KSPDError)
    async def _unavailable(_: Request, error: KSPDError) -> JSONResponse:
        """Its message may name a file or an address, so it goes to the log alone."""
        _LOGGER.error(error)
        return refusal(503, "The index is busy or cannot be reached. Try again. The server's log has the cause.")

    @app.exception_handler(MemoryError)
    @app.exception_handler(RuntimeError)
    async def _exhausted(_: Request, error: Exception) -> JSONResponse:
        if not is_out_of_memory(error):
            raise error
        _LOGGER.error("Memory ran out. Lower --max-queue or --max-megapixels.")
        return refusal(503, "The server is short of memory. Try again.")
