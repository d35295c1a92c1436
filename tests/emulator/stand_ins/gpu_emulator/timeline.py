"""Streams and events. Work is held back until the host waits for it.

A clock maps each queue to how many of its operations are known to come first. Whatever is still
pending has not been waited for, so a new operation that touches the same bytes and does not
have it in its clock lacks a wait.
"""

import itertools
import threading
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass

from gpu_emulator.machine import CUDARuntimeError, EmulatorError

lock = threading.RLock()
history = deque(maxlen=1000)
_pending = []
_late_errors = []
_sticky_status = None
_names = itertools.count()
_blocking_queues = weakref.WeakSet()
_busy_time = defaultdict(float)


@dataclass(frozen=True)
class Touch:
    addresses: range
    writes: bool

    def overlaps(self, addresses):
        return max(self.addresses.start, addresses.start) < min(self.addresses.stop, addresses.stop)


@dataclass(eq=False)
class Operation:
    name: str
    queue: int
    device: int
    clock: dict
    touches: tuple
    run: object

    def precedes(self, clock):
        return self.clock[self.queue] <= clock.get(self.queue, 0)


class Queue:
    def __init__(self, device, blocking=True, default=False):
        self.name = next(_names)
        self.device = device
        self.default = default
        self.clock = {}
        if blocking:
            _blocking_queues.add(self)

    def wait_for(self, clock):
        with lock:
            for queue, count in list(clock.items()):
                self.clock[queue] = max(count, self.clock.get(queue, 0))

    def submit(self, name, touches, run):
        """Queue `run`, which may return its cost in pretend milliseconds."""
        with lock:
            raise_errors()
            if self in _blocking_queues:
                for other in list(_blocking_queues):
                    if other.device == self.device and (self.default or other.default):
                        self.wait_for(other.clock)
            for earlier in list(_pending):
                if not earlier.precedes(self.clock) and _conflict(earlier.touches, touches):
                    raise EmulatorError(f"missing stream wait: {name} may overlap {earlier.name}")
            self.clock[self.name] = self.clock.get(self.name, 0) + 1
            operation = Operation(
                name, self.name, self.device, dict(self.clock), tuple(touches), run
            )
            _pending.append(operation)
            history.append(operation)
            return operation.clock

    def busy_time(self):
        return _busy_time[self.name]


def _conflict(ours, theirs):
    return any(a.overlaps(b.addresses) and (a.writes or b.writes) for a in ours for b in theirs)


def run_until(clock=None):
    """Run the operations in `clock`, or all of them."""
    with lock:
        raise_errors()
        while due := next((o for o in _pending if clock is None or o.precedes(clock)), None):
            _pending.remove(due)
            run, due.run = due.run, None
            _busy_time[due.queue] += run() or 0


def run_device(device):
    with lock:
        waiter = Queue(device, blocking=False)
        for operation in list(_pending):
            if operation.device == device:
                waiter.wait_for(operation.clock)
        run_until(waiter.clock)


def pending_on(addresses):
    with lock:
        return [o for o in _pending if any(touch.overlaps(addresses) for touch in o.touches)]


def report_later(message):
    """For destructors, which cannot raise."""
    _late_errors.append(message)


def inject_error(status=700):
    """Make every call fail from now on, as after a fault on a real GPU."""
    global _sticky_status
    _sticky_status = status


def raise_errors(kind=CUDARuntimeError):
    """`kind` is the error of the CUDA API that the caller stands in for."""
    if _late_errors:
        raise EmulatorError(_late_errors.pop())
    if _sticky_status is not None:
        raise kind(_sticky_status)


def finish():
    """Run what is left, raise what went wrong, and start afresh."""
    global _sticky_status
    try:
        if _sticky_status is None:
            run_until()
    finally:
        _sticky_status = None
        for operation in _pending:
            if operation.name == "an event":  # A tuner keeps them, and outlives the test.
                operation.run()
        _pending.clear()
        _late_errors.clear()
        history.clear()
