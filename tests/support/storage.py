"""Makes the programs' storage fail, through faulty_storage.cc. The test's own view stays whole."""

import contextlib
from pathlib import Path

from tests.support.programs import BIN


class Storage:
    """Affects the programs that are started after it is made."""

    def __init__(self, programs):
        self._folder = programs.folder
        sanitizer = programs.environment.get("ASAN_OPTIONS", "")
        programs.environment |= {
            "LD_PRELOAD": str(BIN.parent / "test-bin" / "libfaulty_storage.so"),
            "ASAN_OPTIONS": f"{sanitizer}:verify_asan_link_order=0",
            "FAULTY_ROOT": str(self._folder),
            **self.variables_of("coordinator"),
        }

    def variables_of(self, node):
        return {"FAULTY_ORDERS": f"{self._folder}/fault-all:{self._folder}/fault-{node}"}

    @contextlib.contextmanager
    def fault(self, kind, path, node="all"):
        """`node` is a worker's id, "coordinator" or "all"."""
        if kind == "empty":
            Path(f"{path}.empty").mkdir(exist_ok=True)
        order, draft = self._folder / f"fault-{node}", self._folder / "fault-draft"
        draft.write_text(f"{kind} {path}\n")
        draft.rename(order)
        try:
            yield
        finally:
            order.unlink()
