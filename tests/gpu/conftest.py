"""`make test-gpu` runs each of these tests in a process of its own."""

import keras
import pytest
from accelerator import IS_DRY_RUN, platform_of


@pytest.fixture
def accelerator():
    """Starts the native backend on its accelerator."""
    if platform_of(keras.ops.ones(2) + 1) == "cpu" and not IS_DRY_RUN:
        pytest.fail("The backend has no accelerator. `DRY_RUN=1` runs on the CPU.")
