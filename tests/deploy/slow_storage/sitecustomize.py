"""On PYTHONPATH, this adds slow://, on which a job stalls halfway while FILE.slow exists."""

import time
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem


class SlowFileSystem(LocalFileSystem):
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slow://"))

    def cat_file(self, path, start=None, end=None, **options):
        if start and start > self.size(path) // 2 and Path(f"{path}.slow").exists():
            Path(f"{path}.reached").touch()
            time.sleep(3)
        return super().cat_file(path, start, end, **options)


fsspec.register_implementation("slow", SlowFileSystem)
