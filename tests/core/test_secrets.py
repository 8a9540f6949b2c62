"""Sealed values, in this process and in one that does not have the key."""

import pickle
import subprocess
import sys

from dask.base import tokenize

from cubesr.core.secrets import seal


def test_a_sealed_value_renames_no_task():
    assert tokenize([seal("?sig=first")]) == tokenize([seal("?sig=second")])


def test_a_saved_value_is_read_only_where_it_was_sealed():
    saved = pickle.dumps(seal({"token": "DUMMYTOKEN"}))
    assert b"DUMMYTOKEN" not in saved
    assert pickle.loads(saved).reveal() == {"token": "DUMMYTOKEN"}
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).reveal())"
    assert subprocess.check_output([sys.executable, "-c", code], input=saved).strip() == b"None"
