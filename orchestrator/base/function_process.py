"""The process that runs one function of the user's, on its main thread and with the user's own imports.

It is run by its path, and imports only the standard library: the user's folder may hold modules of any other name.
"""

import ast
import hashlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# The user's folder as a package, for the modules that cannot be imported by their own names.
_PACKAGE = "_spec_folder"
_OUR_PACKAGES = ("engine", "orchestrator")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def has_rows_argument(function: Callable[..., Any]) -> bool:
    """Return whether a metric function has a third argument that it needs, or that it calls `rows`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    if len(parameters) < 3 or parameters[2].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[2].name == "rows" or parameters[2].default is inspect.Parameter.empty


def _prepare_imports(folder: str, path: list[str]) -> None:
    """Put the user's folder before the installed libraries, but after the standard one, which those rely on."""
    sys.path[:] = [entry for entry in path if entry != folder]
    neighbours = [spec for name in _OUR_PACKAGES if (spec := PathFinder.find_spec(name, [folder])) and _has_code(spec)]
    if neighbours:
        # Once `finesweep.metrics` is loaded, it no longer needs these names.
        import_module("finesweep.metrics")
        taken = [spec.name for spec in neighbours]
        for name in [name for name in sys.modules if name.partition(".")[0] in taken]:
            del sys.modules[name]
    standard = [entry for entry in sys.path if entry == os.path.dirname(os.__file__) or entry.endswith("lib-dynload")]
    sys.path[:] = dict.fromkeys([*standard, folder, *sys.path])

    # A folder with no __init__.py would lose to our package of that name.
    for name, location in [(_PACKAGE, folder), *((s.name, f"{folder}/{s.name}") for s in neighbours if not s.origin)]:
        package = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        package.__path__ = [location]


def _has_code(spec: ModuleSpec) -> bool:
    return bool(spec.origin) or any(any(Path(one).glob("*.py")) for one in spec.submodule_search_locations or ())


def _import_name(module: str, folder: Path) -> str:
    """Return the module's name within the folder's package, if it needs one: for `from . import`, say."""
    file = folder.joinpath(*module.split(".")).with_suffix(".py")
    if not file.is_file():
        return module
    imports = (node for node in ast.walk(ast.parse(file.read_bytes(), file)) if isinstance(node, ast.ImportFrom))
    reaches_the_folder = any(node.level > module.count(".") for node in imports)
    top = module.partition(".")[0]
    found = None if top in sys.modules else find_spec(top)
    is_hidden = top in sys.stdlib_module_names or (found and found.origin and folder not in Path(found.origin).parents)
    return f"{_PACKAGE}.{module}" if reaches_the_folder or is_hidden else module


def _source_digest(own_file: str | None, folder: Path) -> str:
    """Return a digest of the function's module, and of those that it has imported from the user's folder."""
    files = {Path(own_file)} if own_file else set()
    ours = [Path(__file__).parents[2] / name for name in (*_OUR_PACKAGES, "finesweep")]
    for module in list(sys.modules.values()):
        name = inspect.getattr_static(module, "__file__", None)
        if not isinstance(name, str) or not Path(name).is_relative_to(folder):
            continue
        file = Path(name)
        is_library = _LIBRARY_FOLDERS & set(file.relative_to(folder).parts)
        if not is_library and not any(map(file.is_relative_to, [*ours, Path(os.__file__).parent])):
            files.add(file)
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _failure(error: BaseException) -> tuple[str, str, str]:
    return "error", type(error).__name__, str(error)


def _serve(connection: Connection, folder: Path, name: str) -> None:
    module_name, _, function_name = name.partition(":")
    try:
        module = import_module(_import_name(module_name, folder))
        function = getattr(module, function_name)
        if not callable(function):
            raise TypeError(f"{function_name} is not a function")
    except (Exception, SystemExit) as error:
        connection.send(_failure(error))
        return
    connection.send(("result", has_rows_argument(function), _source_digest(getattr(module, "__file__", None), folder)))
    while True:
        arguments = connection.recv()
        try:
            connection.send(("result", float(function(*arguments))))
        except (Exception, SystemExit) as error:
            connection.send(_failure(error))


# A pool that spawns its processes runs this file again in each, under the second name.
if __name__ in ("__main__", "__mp_main__"):
    _prepare_imports(os.environ["FINESWEEP_FUNCTION_FOLDER"], os.environ["FINESWEEP_FUNCTION_PATH"].split(os.pathsep))
if __name__ == "__main__":
    _descriptor, _name = int(sys.argv.pop(1)), sys.argv.pop(1)  # the module may parse the command line
    os.set_inheritable(_descriptor, False)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(_descriptor), Path(os.environ["FINESWEEP_FUNCTION_FOLDER"]), _name)
