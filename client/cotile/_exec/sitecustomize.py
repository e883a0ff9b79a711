"""`cotile exec` puts this folder first on PYTHONPATH, so every Python below it starts here.

That Python may be as old as 3.6, or have no cotile. Nothing is loaded until the program imports onnxruntime.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _serve(onnxruntime: object) -> None:
    if "cotiled" in sys.modules:  # The daemon, its workers and its jobs need the real thing.
        return
    try:
        from cotile._ort.patch import patch
    except ImportError as error:
        message = f"`cotile exec` cannot serve {sys.executable} ({error}); install cotile in that environment"

        def refuse(*_: object, **__: object) -> None:
            raise RuntimeError(message)

        vars(onnxruntime)["InferenceSession"].__init__ = refuse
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


def _hook() -> None:
    from importlib.machinery import SourceFileLoader

    imports = type(sys)("_cotile_imports")
    SourceFileLoader(imports.__name__, os.path.join(os.path.dirname(_HERE), "_ort", "import_hook.py")).exec_module(
        imports
    )
    imports.after_import("onnxruntime", _serve)
    sys.meta_path.append(_ShimFinder)  # type: ignore[arg-type]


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
