"""Defines the routes that keep a catalogue right: its classes, its history, its export and its model."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, HTTPException, Query, UploadFile
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from .._console import ORIGIN, say, warn
from .._data import Data
from .._errors import KSPDError, RequestError, unknown
from .._files import shipped
from .._index import BrowsableIndex, as_class_table, checked_label
from .browsing import Limit
from .forms import MAX_TEXT, only_fields
from .schemas import Change, Class, ClassChange, Count, History, Job, Retraining, Undoing
from .service import Service

_ZIP: dict[int | str, dict[str, Any]] = {200: {"content": {"application/zip": {}}}}


class Jobs:
    """Runs one command at a time on the index. In a thread, it would take turns with the queries for Python's lock."""

    def __init__(self, index: BrowsableIndex) -> None:
        self._index, self._task = index, None
        self.last = Job(action=None, state="idle")

    def start(self, action: str, *arguments: str) -> Job:
        if self.last.state == "running":
            raise HTTPException(409, f"A {self.last.action} is still running. Wait for it to end.")
        self.last = Job(action=action, state="running")
        self._task = asyncio.create_task(self._run(action, arguments))  # type: ignore[assignment]
        return self.last

    async def _run(self, action: str, arguments: tuple[str, ...]) -> None:
        model = ["--model", given] if (given := self._index.given_model) else []
        command = [sys.executable, "-P", "-m", "kspd_retrieval", "index", action, self._index.name, *arguments, *model]
        environment = os.environ | {
            "KSPD_ORIGIN": ORIGIN.get(),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        ended = Job(action=action, state="failed", detail="It failed. The server's log has the cause.")
        try:
            pipes = {
                "stdin": asyncio.subprocess.DEVNULL,
                "stdout": asyncio.subprocess.PIPE,
                "stderr": asyncio.subprocess.PIPE,
            }
            process = await asyncio.create_subprocess_exec(*command, env=environment, **pipes)  # type: ignore[arg-type]
            try:
                printed, said = await process.communicate()
            except asyncio.CancelledError:  # The server is stopping. The index is as it was, or wholly switched.
                process.terminate()
                raise
            say(log := said.decode(errors="replace").strip())
            message = log.rpartition("\n")[2]
            if message.startswith("kspd: ") and not {"/", os.sep} & set(message):  # A path stays in the log.
                ended.detail = message.removeprefix("kspd: ")
            if not process.returncode:
                ended = Job(action=action, state="done", outcome=json.loads(printed or "null"))
        except OSError as error:
            warn(f"Cannot start `kspd index {action}`: {error}")
        finally:
            self.last = ended


def _set_from(index: BrowsableIndex, name: str, content: bytes, column: str | None) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        suffix = Path(name).suffix.lower()
        (file := Path(scratch, f"table{suffix if suffix[1:].isalnum() and len(suffix) < 8 else '.csv'}")).write_bytes(
            content
        )
        try:
            table = as_class_table(Data(file, {"label": column} if column else {}))
        except KSPDError as error:
            raise RequestError(str(error).replace(str(file), "The table")) from error
    return index.set_classes(table)  # type: ignore[arg-type]


def _zipped(index: BrowsableIndex, scratch: Path) -> str:
    try:
        index.export(scratch / "export")
        return shutil.make_archive(str(scratch / "export"), "zip", scratch, "export")
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise


def keeping_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["keep"])
    index, jobs, exporting = service.index, Jobs(service.index), asyncio.Lock()

    async def class_named(label: str) -> Class:
        wanted, listed = checked_label(label), await service.call(index.classes)
        for each in listed:
            if wanted in (each["label"], *each["former_labels"]):
                examples = await service.call(index.examples, {each["label"]: each["count"]})
                return Class(**each, image=examples.get(each["label"]))
        raise HTTPException(404, str(unknown("label", label, [each["label"] for each in listed])))

    @routes.put("/classes", dependencies=[only_fields("table", "column")])
    async def set_classes(
        table: Annotated[UploadFile, File(description="A CSV file with a column `label`, and one row for each class.")],
        column: Annotated[
            str | None, Form(max_length=MAX_TEXT, description="Another name of the labels' column.")
        ] = None,
    ) -> Count:
        """Set the classes' columns from a table. Classes and columns that it lacks stay as they are."""
        return Count(count=await service.call(_set_from, index, table.filename or "", await table.read(), column))

    @routes.get("/classes/{label:path}")
    async def one_class(label: str) -> Class:
        """Return a class, by its label or a former one."""
        return await class_named(label)

    @routes.patch("/classes/{label:path}")
    async def change_class(label: str, change: ClassChange) -> Class:
        """Set some of a class's columns, or rename it. Renaming to a label that exists merges the two."""
        present = (await class_named(label)).label
        if change.label is not None and not checked_label(change.label):
            raise RequestError("A label cannot be blank. Give the class's new one.")
        if change.meta:
            await service.call(index.set_classes, {present: change.meta})
        if change.label is not None and checked_label(change.label) != present:
            await service.call(index.rename, present, change.label)
        return await class_named(change.label or present)

    @routes.delete("/classes/{label:path}")
    async def remove_class(label: str) -> Count:
        """Remove every image of a class. Its columns stay."""
        return Count(count=await service.call(lambda: index.remove(label=label)))

    @routes.get("/history")
    async def history(offset: Annotated[int, Query(ge=0)] = 0, limit: Limit = 24) -> History:
        """List the changes of the last 30 days, the newest first."""
        changes = await service.call(index.history)
        return History(total=len(changes), changes=[Change(**each) for each in changes[offset : offset + limit]])

    @routes.post("/undo")
    async def undo(request: Undoing) -> Change:
        """Take a change back, and return it. For a change of the model, use `/v1/rollback`."""
        return Change(**await service.call(index.undo_quickly, request.change))

    @routes.get("/export", response_class=FileResponse, responses=_ZIP)
    async def export() -> FileResponse:
        """Return what `kspd index export` writes, as a ZIP file."""
        if exporting.locked():
            raise HTTPException(503, "Another export is being written. Try again later.")
        async with exporting:
            archive = await service.call(_zipped, index, scratch := Path(tempfile.mkdtemp()))
        return FileResponse(archive, filename="export.zip", background=BackgroundTask(shutil.rmtree, scratch))

    @routes.post("/retrain", status_code=202)
    async def retrain(request: Retraining) -> Job:
        """Start `kspd index retrain`. `/v1/job` says how it ends."""
        if request.recipe is not None and request.recipe not in shipped("recipes"):
            raise RequestError(str(unknown("recipe", request.recipe, shipped("recipes"))))
        return jobs.start("retrain", *filter(None, [request.recipe]), "--json")

    @routes.post("/rollback", status_code=202)
    async def rollback() -> Job:
        """Start `kspd index rollback`. `/v1/job` says how it ends."""
        return jobs.start("rollback")

    @routes.get("/job")
    async def job() -> Job:
        """Return the state of this server's last retraining or rollback."""
        return jobs.last

    return routes
