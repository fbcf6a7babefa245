"""Store a run under tests/judge/recorded, without the paths of the machine that it ran on.

python tests/real/keep_run.py RUN NAME
"""

import lzma
import re
import shutil
import sqlite3
import sys
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

FOLDERS = re.compile(rb"(?<![\w:/.])/(?:root|home|tmp|work|Users|opt|usr|var)/(?:[\w.+-]+/)*")


def keep(run, name):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copy(Path(run, "run.db"), scratch))
        with closing(sqlite3.connect(copy)) as database:
            # The blobs are stored without compression, so that the whole file compresses well.
            database.create_function(
                "clean", 1, lambda blob: zlib.compress(FOLDERS.sub(b"/", zlib.decompress(blob)), 0)
            )
            for table, column in (("documents", "json"), ("history", "events"), ("parts", "json")):
                database.execute(f"UPDATE {table} SET {column} = clean({column})")
            database.commit()
            database.execute("VACUUM")
        kept = Path(__file__).parents[1] / "judge" / "recorded" / f"{name}.db.xz"
        kept.write_bytes(lzma.compress(copy.read_bytes()))


if __name__ == "__main__":
    keep(*sys.argv[1:])
