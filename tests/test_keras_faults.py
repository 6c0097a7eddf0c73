"""Each example of docs/keras-faults.md still shows its fault in plain Keras."""

import re

import pages
import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.slow

RUN_WITHOUT_THE_PACKAGE = """
    import doctest, sys

    failed, attempted = doctest.testfile(sys.argv[1], module_relative=False)
    assert "keras_tfdata_patch" not in sys.modules
    assert attempted and not failed
"""


def test_examples_for_this_backend(tmp_path):
    page = (ROOT / "docs" / "keras-faults.md").read_text()
    setup, *examples = re.findall(r"```pycon\n(.*?)```", page, re.DOTALL)
    chosen = [
        example
        for example in examples
        if pages.is_for_this_backend(example.removeprefix(">>> "))
    ]
    path = tmp_path / "examples.txt"
    path.write_text("\n".join([setup, *chosen]))

    assert chosen
    run_python(RUN_WITHOUT_THE_PACKAGE, path, cwd=tmp_path)
