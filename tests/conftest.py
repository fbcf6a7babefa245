import os
import signal

import pytest


def pytest_configure():
    # The tests start hundreds of processes, and each would compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Under nohup or `&` these come ignored, and the processes that tests send them to would inherit that.
    # A handler that does nothing is not inherited.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("LOADCHAOS_SLOW_TESTS"):
        pytest.skip("slow: set LOADCHAOS_SLOW_TESTS=1, as .ci/run does")
