"""The `kspd` command: it parses, calls a workflow and prints.

A command imports its workflow only when it runs, which keeps `--help` quick.
"""

import atexit
import gc
import logging
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import torch
from cyclopts import CycloptsError

from .._console import ORIGIN, is_main, printable, recording_warnings, setting
from .._distributed import leave_group, use_every_core
from .._errors import KSPDError, is_out_of_memory
from .commands import app
from .index import index
from .keeping import classes, export, history, rename, retrain, rollback, undo
from .serve import serve

atexit.register(gc.freeze)  # Collecting torch's objects on the way out would take a second.
for command in (classes, rename, history, undo, export, retrain, rollback):
    index.command(command)
app.command(index)
app.command(serve)

_USER_ERROR, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def _fail(message: str, status: int = _USER_ERROR) -> NoReturn:
    if not is_main():
        # Most errors occur in every process. Waiting lets the main one print the message alone, since
        # the launcher then ends the others.
        time.sleep(10)
    print(f"kspd: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):  # A file's name need not fit the terminal's encoding.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    for library in ("huggingface_hub", "accelerate"):
        logging.getLogger(library).setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
    use_every_core()
    torch.backends.cudnn.allow_tf32 = False  # So that fp32 means fp32. The library leaves this to its caller.
    try:
        with recording_warnings(), setting(ORIGIN, os.environ.get("KSPD_ORIGIN") or "command line"):
            app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except SystemExit:  # After SIGTERM, all processes stop at the same step.
        leave_group()
        raise
    except CycloptsError as error:
        _fail(f"{error} See --help.")
    except KSPDError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        _fail("Interrupted.", _INTERRUPTED)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_BROKEN_PIPE)
    except OSError as error:
        _fail(f"{error}. Check the path, its permissions and the free space on its disk.")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        _fail("Memory ran out. Free some, or choose a smaller backbone, image size or embedding.")
    # This is skipped after an error. It waits for the other processes, which may be waiting for this one.
    leave_group()
