"""Acts on a module once it has been imported, without importing it.

`cotile exec` loads this file by its path into programs that may have no cotile, so it needs only the standard library,
and only the syntax of Python 3.6.
"""

import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every such program.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Action = Callable[[ModuleType], object]


def after_import(name: str, action: "Action") -> None:
    """Calls `action` now if the module is there, or else when its import has run."""
    module = sys.modules.get(name)
    if module:
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: "Action") -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if spec.loader:
                    spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any", action: "Action") -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)
