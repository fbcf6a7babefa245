import signal


def pytest_configure():
    # Under nohup or `&` these come ignored, and the processes that tests send them to would inherit that.
    # A handler that does nothing is not inherited.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
