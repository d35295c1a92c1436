"""Stand-ins for the programs of a GPU host."""

from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"


def write_program(path, shell_code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{shell_code}\n")
    path.chmod(0o755)
