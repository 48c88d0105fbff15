"""No test of the data may open a socket, except to its own server."""

import socket

import pytest


@pytest.fixture(autouse=True)
def allowed_addresses(monkeypatch):
    """Refuses connections to any other address, and fails even if a library hides the error."""
    allowed, refused = [], []

    def guard(real, address_of):
        def guarded(*arguments, **options):
            if address_of(arguments) not in allowed:
                refused.append(arguments)
                raise OSError("This test has no network.")
            return real(*arguments, **options)

        return guarded

    monkeypatch.setattr(socket, "getaddrinfo", guard(socket.getaddrinfo, lambda given: given[:2]))
    for name in "connect", "connect_ex":
        real = getattr(socket.socket, name)
        monkeypatch.setattr(socket.socket, name, guard(real, lambda given: given[1]))
    yield allowed
    assert not refused
