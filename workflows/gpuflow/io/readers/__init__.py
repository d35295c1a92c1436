"""Open a stack of frames, whatever holds it."""

from gpuflow.io.readers.dispatch import SourceLike, open_frames

__all__ = ["SourceLike", "open_frames"]
