"""The kernel cache, in memory and on disk.

An entry is built in a folder of its own, and appears when a manifest naming that folder and its
checksums is renamed into place. Whatever goes wrong on disk, the kernel is built again.
"""

import contextlib
import hashlib
import json
import linecache
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Build = Callable[[ModuleType, Path | None], T]
"""Makes kernels from the imported source. It may keep binaries in the folder, if given one."""


class Key(NamedTuple):
    """Everything that changes the binary."""

    source: str
    helpers: str
    """A digest of the code that the source imports."""
    tools: str
    target: str
    config: str = ""
    """The launch settings. The source alone does not show the number of warps."""

    @property
    def name(self) -> str:
        return hashlib.sha256(repr((*self, sys.version)).encode()).hexdigest()[:32]


_loaded: dict[tuple[Key, Any], Any] = {}
_lock = threading.RLock()


def digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def load(key: Key, build: Build[T], device: Any = None) -> T:
    """What `build` makes of the key's source, once for each process and device."""
    with _lock:
        if (key, device) not in _loaded:
            try:
                _loaded[key, device] = _load_from_disk(key, build)
            except OSError:
                _loaded[key, device] = build(_import(key, f"<symstep {key.name}>"), None)
        return _loaded[key, device]


def _root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"  # As for torch's own.
    base = os.environ.get("SYMSTEP_CACHE_DIR") or f"{caches}/symstep"
    root = Path(os.path.expanduser(base)).absolute() / "kernels"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"{root} holds code that gets run, but others can write to it")
    return root


def _load_from_disk(key: Key, build: Build[T]) -> T:
    manifest = _root() / f"{key.name}.json"
    if folder := _verified(manifest):
        # Numba and Triton raise many kinds of error on an entry that they cannot use.
        with contextlib.suppress(Exception):
            return build(_import(key, str(folder / "kernels.py")), folder)
    folder = Path(tempfile.mkdtemp(prefix=f"{key.name}-", dir=manifest.parent))
    try:
        (folder / "kernels.py").write_text(key.source, encoding="utf-8")
        kernels = build(_import(key, str(folder / "kernels.py")), folder)
        files = (file for file in folder.rglob("*") if file.is_file())
        checksums = {str(file.relative_to(folder)): digest([file]) for file in files}
        (folder / "manifest").write_text(json.dumps({"folder": folder.name, "files": checksums}))
        os.replace(folder / "manifest", manifest)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return kernels


def _verified(manifest: Path) -> Path | None:
    """The entry's folder, if it is whole. A damaged binary could crash rather than raise."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        entry = json.loads(manifest.read_text())
        folder = manifest.parent / entry["folder"]
        if all(digest([folder / name]) == known for name, known in entry["files"].items()):
            return folder
    return None


def _import(key: Key, filename: str) -> ModuleType:
    """Run the source that is in hand. The file is only for tools that want one."""
    module = ModuleType(f"symstep_kernels_{key.name}")
    sys.modules[module.__name__] = module
    linecache.cache[filename] = (len(key.source), None, key.source.splitlines(True), filename)
    exec(compile(key.source, filename, "exec"), vars(module))
    return module
