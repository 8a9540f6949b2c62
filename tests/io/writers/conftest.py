import os

import pytest


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would miss a sync. One test checks that they are asked for."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
