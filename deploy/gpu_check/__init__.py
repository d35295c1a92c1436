"""The parts of deploy/gpu-check. Only its two pytest plugins need more than Python itself."""
