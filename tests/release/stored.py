"""Files that earlier releases wrote, and a way to work on a copy of them.

| In files/RELEASE/ | Is |
|---|---|
| clips/, data/ | three videos, and their prepared folder |
| run.yaml, run/ | `dsv train` on two ranks, sparse since step 5 and finished at step 8 |
| base/ | its export |
| lora.yaml, lora/ | a LoRA on that, finished at step 6 |
| state/ | a coordinator's, with jobs named succeeded, paused, cancelled and queued |
| state.sql | the same jobs in a dump of PostgreSQL, from 0.2.0 on |
| attention.safetensors | a SparseAttention's state dictionary, after four steps |
| expected.json | what the release listed, and the losses of its next steps |
| examples/ | the release's example job files |
"""

import contextlib
import json
import shutil
import tempfile
import zlib
from pathlib import Path

import torch

RELEASES = {folder.name: folder for folder in sorted(Path(__file__).with_name("files").iterdir())}
FILES = RELEASES["0.1.0"]
# The files hold this path. A copy's is as long, so its bytes can replace these even in a database.
WRITTEN_IN = Path("/tmp/dsv-release-XXXXXXXX")

GRID = (4, 8, 8)
ATTENTION = {"heads": 2, "head_dim": 24, "max_tokens": 256, "steps": 100}
STAGES = {"dense_above": 1, "max_dense_steps": 2, "ramp_steps": 0}
# The later files have the default rule of their release.
SPARSITY = {"0.1.0": STAGES | {"density": 0.5}, "0.2.0": STAGES}


def attention_inputs(step):
    return torch.randn(3, 1, 2, 256, 24, generator=torch.Generator().manual_seed(step))


@contextlib.contextmanager
def stored_files(release="0.1.0"):
    """Yields a folder that is as if the release had just written it."""
    with tempfile.TemporaryDirectory(prefix="dsv-release-", dir=WRITTEN_IN.parent) as name:
        root = Path(name)
        assert len(name) == len(str(WRITTEN_IN))
        shutil.copytree(RELEASES[release], root, symlinks=True, dirs_exist_ok=True)
        for file in root.rglob("*"):
            old, new = bytes(WRITTEN_IN), bytes(root)
            if file.suffix == ".sql":
                old, new = old.hex().encode(), new.hex().encode()
            if file.is_file() and old in (contents := file.read_bytes()):
                file.write_bytes(contents.replace(old, new))
        for file in root.rglob("checkpoint.json"):
            index = json.loads(file.read_text())
            index["files"]["state.json"]["crc32"] = zlib.crc32(
                file.with_name("state.json").read_bytes()
            )
            file.write_text(json.dumps(index))
        yield root
