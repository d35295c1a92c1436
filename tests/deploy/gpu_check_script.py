"""The names in deploy/gpu-check, which is a program and so cannot be imported."""

import runpy
import sys
from types import SimpleNamespace
from unittest.mock import patch

from tests.deploy.programs import DEPLOY

with patch.object(sys, "path", [str(DEPLOY), *sys.path]):
    script = SimpleNamespace(**runpy.run_path(str(DEPLOY / "gpu-check")))
