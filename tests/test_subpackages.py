"""The subpackages that the proposal offers by themselves work without the others."""

import pytest
from helpers import ROOT, run_python

pytestmark = [pytest.mark.process, pytest.mark.once]

# The package without its `__init__.py`, which would install every subpackage.
PROGRAM = """
import sys, types, keras, pytest

package = sys.modules["keras_tfdata_patch"] = types.ModuleType("keras_tfdata_patch")
package.__path__ = [sys.argv[1]]
from keras_tfdata_patch._patching import installation
{set_up}
status = pytest.main(["-q", "-m", "not slow", "-k", sys.argv[2], sys.argv[3]])
print("loaded:", *sorted({{name.split(".")[1] for name in sys.modules
                         if name.startswith("keras_tfdata_patch.")}}))
print("patches:", len(installation.patches))
sys.exit(status)
"""
BASE = {"_compat", "_core", "_native", "_patching"}


def run_alone(set_up, file, tests):
    """Runs some tests of a subpackage, and returns the parts and the patches in use."""
    program = PROGRAM.format(set_up=set_up)
    package, selection = ROOT / "keras_tfdata_patch", " or ".join(tests)
    output = run_python(program, package, selection, ROOT / "tests" / file).stdout
    *_, loaded, patches = output.splitlines()
    return set(loaded.split()[1:]) - BASE, int(patches.split()[1])


def test_python_values_alone():
    set_up = """
from keras_tfdata_patch import _values
installation.install(_values.PATCHES)
package.compute_output_spec = _values.output_specs.compute_output_spec
"""
    tests = """
        known_sizes arithmetic nested_model sequential_passes constant_that_changes
        one_size_per_batch mask_passes likely_mistakes list_of_numbers own_output_spec
    """
    loaded, _ = run_alone(set_up, "values/test_python_values.py", tests.split())
    assert loaded == {"_values"}


def test_data_layer_with_no_patches():
    set_up = """
from keras_tfdata_patch._loaders.data_layer import DataLayer
package.DataLayer = DataLayer
"""
    tests = """
        saves_and_loads copy_draws grain_threads each_thread
        loader_workers_and_epochs unless_told_otherwise
    """
    assert run_alone(set_up, "test_data_layer.py", tests.split()) == (
        {"_loaders"},
        0,
    )
