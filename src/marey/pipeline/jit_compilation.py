"""Report Numba's JIT compilation, and serialize it across processes."""

import platform
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from pathlib import Path

from numba.core import event

from marey.formats.common.atomic_write import acquire_file_lock, sanitize_file_name

_REGISTRATION_LOCK = threading.Lock()
_registered = False


class _InterprocessCompilerLock(event.Listener, threading.local):
    """Extend Numba's compiler lock to all processes. Numba reads its cache under that lock, so a waiting process reuses
    the compiled code.
    """

    def __init__(self, lock: Path) -> None:
        self._lock, self._depth, self._held = lock, 0, ExitStack()

    def on_start(self, _: event.Event) -> None:
        self._depth += 1
        if self._depth == 1:
            self._held.enter_context(acquire_file_lock(self._lock))

    def on_end(self, _: event.Event) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            self._held.close()


class _CompilationListener(event.Listener):
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = cache(callback)

    def on_start(self, _: event.Event) -> None:
        self._callback()

    def on_end(self, _: event.Event) -> None:
        pass


def on_first_compilation(callback: Callable[[], None]) -> AbstractContextManager[object]:
    """Within the block, call `callback` once if a function is missing from Numba's cache."""
    return event.install_listener("numba:compile", _CompilationListener(callback))


def install_compiler_lock() -> None:
    """Make this process wait while another process compiles."""
    from marey.vision.inference import get_cache_directory  # loads the networks' code

    global _registered
    with _REGISTRATION_LOCK:
        if not _registered:
            lock = get_cache_directory() / f".compiling-{sanitize_file_name(platform.node())}.lock"
            event.register("numba:compiler_lock", _InterprocessCompilerLock(lock))
            _registered = True
