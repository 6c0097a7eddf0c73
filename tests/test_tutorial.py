"""docs/tutorial.md, run from the page, does what the page says."""

import contextlib
import io
import re
from pathlib import Path

import keras
import numpy as np
import pages
import pytest
from helpers import BACKENDS, NATIVE, ROOT, count_distinct
from matplotlib.image import imread

PAGE = (ROOT / "docs" / "tutorial.md").read_text()

# PyTorch runs it in half the time of JAX.
USUAL_BACKEND = "torch" if "torch" in BACKENDS else BACKENDS[0]
pytestmark = [] if NATIVE == USUAL_BACKEND else [pytest.mark.slow]


def test_tutorial(tmp_path):
    """One test, since each worker that took a part would have to run the page."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        tutorial = pages.run(PAGE, tmp_path)
    tutorial.folder, tutorial.printed = tmp_path, printed.getvalue()
    check_the_saved_model_has_learned(tutorial)
    check_each_epoch_has_every_photo_in_a_new_order(tutorial)
    check_the_resumed_run_starts_where_the_other_stopped(tutorial)
    check_it_prints_what_the_page_shows(tutorial)
    check_it_draws_the_pictures_of_the_page(tutorial)


def check_the_saved_model_has_learned(tutorial):
    assert tutorial.accuracy > 0.9
    model = keras.saving.load_model(tutorial.folder / "classifier.keras")
    assert model.predict(tutorial.images, verbose=0).argmax(1).tolist() == [*range(5)]


def check_each_epoch_has_every_photo_in_a_new_order(tutorial):
    with contextlib.chdir(tutorial.folder):
        first, second = (np.ravel([y for _, y in tutorial.dataset]) for _ in range(2))
    assert np.bincount(first).tolist() == np.bincount(second).tolist() == [128] * 5
    assert np.mean(first == second) < 0.3


def check_the_resumed_run_starts_where_the_other_stopped(tutorial):
    events = re.findall(r"Epoch (\d)/6|(Interrupted)", tutorial.printed)
    assert list(map("".join, events)) == [*"123456", *"123", "Interrupted", *"456"]


def check_it_prints_what_the_page_shows(tutorial):
    def without_timings(text):
        text = " ".join(text.split())  # Longer times move the line breaks.
        return re.sub(r"step \d+, \S+ with [\d.]+ ms of [\d.]+ ms", "", text)

    blocks = re.findall(r"^```text\n(.*?)^```", PAGE, re.S | re.M)
    assert blocks
    for shown in blocks:
        assert without_timings(shown) in without_timings(tutorial.printed)


def check_it_draws_the_pictures_of_the_page(tutorial):
    assert count_distinct(np.concatenate(tutorial.passes)) == 15
    shown = re.findall(r"!\[.*\]\((.*)\)", PAGE)
    assert shown == sorted(path.name for path in tutorial.folder.glob("*.png"))
    for name in shown:
        assert imread(Path(tutorial.folder, name)).std() > 0.1
