"""Every private name of Keras and TensorFlow is checked when we are imported."""

import ast
import re

import pytest
from helpers import ROOT

from keras_tfdata_patch._compat import attributes, keras_internals
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import MissingTargetError

pytestmark = pytest.mark.core
PACKAGE = ROOT / "keras_tfdata_patch"
# The adapters of the other backends are not imported, and use those frameworks.
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.parent.name != "_native" or path.stem in ("base", keras_internals.NATIVE)
}
NODES = [(name, node) for name, tree in TREES.items() for node in ast.walk(tree)]
#: Attributes of Python's and PyTorch's objects, and those that we add to others'.
NOT_THEIRS = re.compile(r"__.*|_fields|_getframe|_version|_tfdata_.*")


def test_private_modules_are_imported_in_few_places():
    imported = [
        (name, getattr(node, "module", None) or node.names[0].name)
        for name, node in NODES
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    private = re.compile(r"keras\.src|tensorflow\.(python|core|compiler)")
    users = {name for name, module in imported if private.match(module)}
    assert users and all(re.match(r"_compat/|\w+/internals.py", name) for name in users)


def private_attribute(node):
    """The name in `x._name` or `getattr(x, "_name")`, unless `x` is `self`."""
    if isinstance(node, ast.Attribute):
        owner, name = node.value, node.attr
    elif isinstance(node, ast.Call) and re.fullmatch("...attr", ast.unparse(node.func)):
        owner, name = node.args[0], getattr(node.args[1], "value", None)
    else:
        return None
    is_private = isinstance(name, str) and name[0] == "_"
    is_own = ast.unparse(owner) in ("self", "cls", "super()")
    return name if is_private and not is_own else None


def test_private_attributes_are_checked():
    used = {private_attribute(node) for _, node in NODES} - {None}
    theirs = {name for name in used if not NOT_THEIRS.fullmatch(name)}
    assert "_variant_tensor" in theirs
    of_other_backends = {"_distribute_strategy"} if native.is_foreign else set()
    assert theirs - attributes.checked - of_other_backends == set()


def test_attribute_that_has_moved_is_named():
    with pytest.raises(MissingTargetError, match=r"Graph\._gone` is missing"):
        attributes.require_attributes({"tensorflow:Graph": "_functions _gone"})


def test_fix_that_never_calls_keras_says_so_by_the_name_of_its_parameter():
    """Only then is Keras's code checked before the fix replaces it."""
    unused = [
        f"{name}: {node.name}"
        for name, node in NODES
        if name.startswith(("_fixes", "_older")) and isinstance(node, ast.FunctionDef)
        if ast.unparse(node.args).startswith("original")
        if not any(getattr(x, "id", "") == "original" for x in ast.walk(node))
    ]
    assert unused == []
