"""Imports user modules by name or by file path, and reports import errors on one line."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
import traceback
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from perdure.shared.errors import AppError, truncate_line


def load_module(source: str | os.PathLike[str]) -> ModuleType:
    """Imports a file, a package directory, or a module name (also from the working directory)."""
    text = os.fspath(source)
    is_path = not isinstance(source, str) or text.lower().endswith(".py") or os.sep in text
    try:
        if is_path:
            return _import_path(Path(text).expanduser())
        if not all(part.isidentifier() for part in text.replace("-", "_").split(".")):
            raise AppError(f"{text!r} is neither a module's name nor a path to a .py file")
        _add_to_search_path(Path.cwd())
        return importlib.import_module(text)
    except AppError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{text}.".startswith(f"{error.name}."):
            raise AppError(f"there is no module {text!r} here or on Python's path") from None
        raise AppError(f"{text} does not import: {format_import_error(error)}") from error


def _import_path(source: Path) -> ModuleType:
    path = (source / "__init__.py" if source.is_dir() else source).resolve()
    if not path.is_file():
        problem = "is a directory without __init__.py; expected a package or a .py file"
        raise AppError(f"{source} {problem}" if source.is_dir() else f"there is no file {source}")
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    name = ".".join(parts)
    # Executing a file twice would define each of its classes twice.
    if module := _find_imported_module(path, name):
        return module
    _add_to_search_path(root)
    importlib.invalidate_caches()
    if all("." not in part for part in parts) and _is_imported_from(parts[0], root):
        return importlib.import_module(name)
    # The name resolves to another module, as with two files named app.py or one named email.py.
    name = f"_{sha256(os.fsencode(path)).hexdigest()[:8]}.{path.stem.replace('.', '_')}"
    loader: Any = importlib.machinery.SourceFileLoader(name, str(path))  # 3.15's stubs reject it
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _find_imported_module(path: Path, likely_name: str) -> ModuleType | None:
    for module in [sys.modules.get(likely_name), *sys.modules.values()]:
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and os.path.basename(file) == path.name and Path(file).resolve() == path:
            return module
    return None


def _is_imported_from(top_level_name: str, directory: Path) -> bool:
    """Returns whether `import top_level_name` would load a file or package in `directory`."""
    try:
        spec = importlib.util.find_spec(top_level_name)
    except ValueError:
        return False
    paths = (directory / f"{top_level_name}.py", directory / top_level_name / "__init__.py")
    return spec is not None and Path(spec.origin or "").resolve() in paths


def _add_to_search_path(directory: Path) -> None:
    """Inserts `directory` before site-packages, as for a script, but after the standard library."""
    if str(directory) not in sys.path:
        site_packages = sysconfig.get_path("purelib")
        index = sys.path.index(site_packages) if site_packages in sys.path else len(sys.path)
        sys.path.insert(index, str(directory))


def format_location(filename: str, line_number: int | None) -> str:
    """Returns `file:line`, with the file relative to the working directory if it is inside it."""
    path, cwd = Path(filename), Path.cwd()
    return f"{path.relative_to(cwd) if path.is_relative_to(cwd) else path}:{line_number}"


def format_import_error(error: BaseException) -> str:
    """Formats `error` with the innermost line of user code in its traceback."""
    error_type = type(error).__name__
    if isinstance(error, SyntaxError) and error.filename:
        return f"{format_location(error.filename, error.lineno)}: {error_type}: {error.msg}"
    perdure_root = str(Path(__file__).parents[1]) + os.sep
    library_prefixes = ("<", perdure_root, *map(sysconfig.get_path, ("stdlib", "purelib")))
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
    frame = (user_frames or frames)[-1]
    summary = truncate_line(f"{error_type}: {error}")
    return f"{format_location(frame.filename, frame.lineno)}: {summary}"
