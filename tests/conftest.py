import gc
import signal

import pytest

# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def collect_garbage():
    """So that a socket left open fails the test that left it, and not some later one."""
    yield
    gc.collect()
