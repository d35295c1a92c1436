"""For the processes that tests start: what conftest.py does for their own."""

import gc

gc.set_threshold(50_000)
