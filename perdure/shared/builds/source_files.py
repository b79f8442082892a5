"""Finds an app's source files, hashes them independently of where they are, and pins their text."""

import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from types import ModuleType

_IMPORT_PATTERN = re.compile(rb"(?m)^[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([^\n#;]+))")
_STDLIB_DIRECTORY = Path(sysconfig.get_path("stdlib"))
_pinned_specs: dict[str, object] = {}  # by file; an import or a reload creates a new `__spec__`


def compute_digest(*parts: bytes) -> str:
    return blake2b(b"\0".join(parts), digest_size=6).hexdigest()


def hash_sources(modules: Iterable[ModuleType]) -> tuple[str, set[Path]]:
    """Returns a digest and the paths of the top-level packages and modules that make up the app.

    They are those that contain `modules`, and those that any of their files imports from outside
    the standard library and site-packages.
    """
    roots = list(dict.fromkeys(root for module in modules for root in _list_roots(module)))
    file_digests, visited_names = [], {"perdure", "__main__", *sys.stdlib_module_names}
    for root in roots:  # grows while it is iterated
        for path in _iter_files(root):
            status = path.stat()
            digest, imported_names = _read_file(path, status.st_mtime_ns, status.st_size)
            file_digests.append(f"{path.relative_to(root).as_posix()} {digest}".encode())
            for name in imported_names - visited_names:
                visited_names.add(name)
                roots += [p for p in _find_module(name) if p not in roots and not is_library(p)]
    return compute_digest(*sorted(file_digests)), set(roots)


def pin_sources(modules: list[ModuleType], roots: set[Path]) -> None:
    """Keeps the text of the app's imported files in `linecache`, whatever is later written to them.

    Stacks, tracebacks and the decider's source analysis read lines from there, by line number.
    """
    names = {root.stem for root in roots}
    imported = [m for name, m in sys.modules.copy().items() if name.partition(".")[0] in names]
    for module in (*modules, *imported):
        file, spec = getattr(module, "__file__", None), getattr(module, "__spec__", None)
        if file and (spec is None or _pinned_specs.get(file) is not spec):
            _pinned_specs[file] = spec
            if lines := linecache.updatecache(file):
                linecache.cache[file] = 0, None, lines, file  # without an mtime, it never expires


def hash_libraries() -> str:
    """Returns a digest of the versions of Python and of every installed distribution."""
    names = [p.name for directory in sys.path for p in Path(directory).glob("*.dist-info")]
    return compute_digest(sys.version.encode(), *map(os.fsencode, sorted(set(names))))


def is_library(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(_STDLIB_DIRECTORY)


def _list_roots(module: ModuleType) -> list[Path]:
    file = vars(module).get("__file__")
    if not file or not os.path.isfile(file):  # a notebook or an interactive session
        return []
    path = Path(file).resolve()
    # `__package__` also names the package of a module that runs as `__main__`.
    depth = len(module.__package__.split(".")) if module.__package__ in sys.modules else 0
    root = path.parents[depth - 1] if depth else path
    while (root.parent / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return [root]


def _find_module(name: str) -> list[Path]:
    """Locates a top-level module or package without importing it."""
    try:
        spec = importlib.util.find_spec(name)
    except ImportError, ValueError:
        return []
    if spec is None:
        return []
    locations = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(location).resolve() for location in locations if os.path.exists(location)]


def _iter_files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for directory, subdirectories, file_names in root.walk():
        is_environment = "pyvenv.cfg" in file_names
        subdirectories[:] = [d for d in subdirectories if d.isidentifier() and not is_environment]
        paths = (directory / name for name in file_names if name.endswith(".py") and name[0] != ".")
        yield from filter(Path.is_file, paths)


@lru_cache(maxsize=65_536)
def _read_file(path: Path, modified_ns: int, size_bytes: int) -> tuple[str, frozenset[str]]:
    """Returns the file's digest, and the top-level names that it imports."""
    source = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    names = {
        match.group().decode()
        for package, modules in _IMPORT_PATTERN.findall(source)
        for module in (package or modules).split(b",")
        if (match := re.search(rb"\w+", module))
    }
    return compute_digest(source), frozenset(names)
