"""Warnings are errors in tests. These marks say that a test expects one."""

import pytest

#: For a test that cuts a warm-up short, or runs one on a task with nothing to learn.
expects_untrusted_groups = pytest.mark.filterwarnings(
    "ignore:The warm-up ended with groups that cannot be trusted:UserWarning"
)
