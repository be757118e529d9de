"""Tests that need a program which is missing say how to get it. In CI they fail instead."""

import os

import pytest


def need(present, how_to_get):
    if not present:
        (pytest.fail if os.environ.get("TRACE_TEST_NO_SKIPS") else pytest.skip)(how_to_get)
