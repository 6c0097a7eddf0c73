"""The support page follows the sweep, and the sweep meets the project's targets."""

import pytest

from .cases import FUNCTIONS, LAYERS
from .exceptions import BACKENDS
from .support_page import PAGE, regenerate, score

pytestmark = pytest.mark.once


def test_page_is_up_to_date():
    page = PAGE.read_text()
    assert page == regenerate(page), "Run `python -m tests.conformance.support_page`."


@pytest.mark.parametrize("backend", BACKENDS)
def test_few_functions_and_layers_are_exceptions(backend):
    for names, target in (FUNCTIONS, 0.98), (LAYERS, 0.95):
        matching, mended, present = score(names, backend)
        assert (matching + mended) / present >= target
