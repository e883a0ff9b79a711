"""`cotile exec` puts this folder first on PYTHONPATH, so every Python below it starts here.

That Python may be as old as 3.6, or have no cotile. Nothing is loaded until the program imports onnxruntime.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _serve(onnxruntime: object) -> None:
    if "cotiled" in sys.modules:  # The daemon, its workers and its jobs need the real thing.
        return
    try:
        from cotile._ort.patch import patch
    except ImportError as error:
        message = f"`cotile exec` cannot serve {sys.executable} ({error}); install cotile in that environment"

        session = vars(onnxruntime)["InferenceSession"]
        construct, said = session.__init__, []  # type: ignore[var-annotated]

        def unserved(*arguments: object, **keywords: object) -> None:
            if os.environ.get("COTILE_EXEC_STRICT"):
                raise RuntimeError(message)
            construct(*arguments, **keywords)
            if not said:
                said.append(sys.stderr.write(f"cotile: warning: each session runs in-process: {message}\n"))

        session.__init__ = unserved
    else:
        patch(onnxruntime)


class _ShimFinder:
    """The last finder, which is asked only where onnxruntime is not installed."""

    @staticmethod
    def find_spec(name: str, *_: object) -> object:
        if name != "onnxruntime" or "cotiled" in sys.modules:
            return None
        from importlib import util

        client = util.find_spec("cotile")
        path = os.path.join(os.path.dirname(client.origin), "_ort", "shim.py") if client and client.origin else ""
        return util.spec_from_file_location(name, path) if os.path.exists(path) else None


def _load(path: str) -> "Any":
    """Loads one of cotile's files as a module of its own."""
    from importlib.machinery import SourceFileLoader

    module = type(sys)("_cotile_" + os.path.basename(path)[:-3])
    SourceFileLoader(module.__name__, os.path.join(os.path.dirname(_HERE), path)).exec_module(module)
    return module


def _check_library() -> None:
    """Looks once more as the program exits, since the watcher only looks from time to time."""
    if "cotiled" not in sys.modules and os.environ.get("COTILE_EXEC_MARKS"):
        _load("_exec/cotile_watcher.py").check_library(os.environ["COTILE_EXEC_MARKS"], os.getpid())


def _hook() -> None:
    import atexit

    _load("_ort/import_hook.py").after_import("onnxruntime", _serve)
    sys.meta_path.append(_ShimFinder)  # type: ignore[arg-type]
    atexit.register(_check_library)


def _run_hidden() -> None:
    """Imports the sitecustomize that this one stands in front of.

    This folder then returns to `sys.path`, from which many programs make their children's PYTHONPATH.
    """
    sys.path[:] = [folder for folder in sys.path if os.path.normpath(folder) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        sys.path.insert(0, _HERE)


if __name__ == "sitecustomize":
    _hook()
    _run_hidden()
