import socket

import pytest


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    """A local checkpoint needs none. Libraries swallow the error, so the attempts are counted."""

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("tests have no network")

    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts
