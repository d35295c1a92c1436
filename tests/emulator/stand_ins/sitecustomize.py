"""For the hundreds of processes that the tests start, a tenth of whose time would be collecting."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
