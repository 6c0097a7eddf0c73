"""The patching machinery, on made-up targets."""

import contextlib
import importlib
import pkgutil
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import all_patches

import keras_tfdata_patch as package
from keras_tfdata_patch._patching import (
    Installation,
    MissingTargetError,
    Patch,
    declared,
    installation,
    resolve,
    wrapping,
)

pytestmark = pytest.mark.once


@pytest.fixture
def target(monkeypatch):
    module = types.ModuleType("made_up")
    source = """
def number(x=1): return x
class Base:
    def method(self, x): return x
class Child(Base): pass
"""
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, "made_up", module)
    return module


@wrapping
def doubled(original, *args):
    return 2 * original(*args)


def row(owner="made_up", attribute="number", replace=doubled, **options):
    return Patch(owner, attribute, replace, "a reason", **options)


def test_replacement_leaves_in_place_what_someone_put_there_later(target):
    installation = Installation()
    installation.install([row(while_tracing=True, replaces=True)])
    target.number = lambda: 7
    with installation.tracing():
        assert target.number() == 7


@wrapping
def needs_y(original, self, y):
    return y


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row(attribute="gone"), "made_up.gone"),
        (row(owner="made_up:Gone"), "made_up:Gone"),
        (row("made_up:Base", "method", needs_y), "no parameter `y`"),
        (row(attribute="Base", in_place=True), "not a plain function"),
    ],
)
def test_missing_target_changes_nothing(target, bad, message):
    with pytest.raises(MissingTargetError, match=message):
        Installation().install([row(), bad])
    assert target.number() == 1


def test_failure_while_applying_is_rolled_back(target):
    immutable = row("builtins:int", "bit_length", lambda original: None)
    with pytest.raises(TypeError, match="immutable"):
        Installation().install([row(in_place=True), immutable])
    assert target.number() == 1


def test_patch_in_place_reaches_a_name_imported_earlier(target):
    number, installation = target.number, Installation()
    installation.install([row(in_place=True, while_tracing=True)])
    with installation.tracing():
        assert number() == 2
    assert number() == 1


def test_inherited_attribute_is_inherited_again(target):
    installation = Installation()
    installation.install([row("made_up:Child", "method", while_tracing=True)])
    with installation.tracing():
        assert (target.Child().method(3), target.Base().method(3)) == (6, 3)
    assert "method" not in vars(target.Child)


def test_temporary_patch_stays_until_the_last_thread_is_done(target):
    installation, entered, leave = Installation(), threading.Event(), threading.Event()
    installation.install([row(while_tracing=True)])

    def trace():
        with installation.tracing():
            entered.set()
            leave.wait()

    thread = threading.Thread(target=trace)
    with installation.tracing():
        thread.start()
        entered.wait()
    during = target.number()
    leave.set()
    thread.join()
    assert (during, target.number()) == (2, 1)


def test_patches_reach_their_targets_by_public_paths_where_they_can():
    private = [
        (owner, name)
        for patch in all_patches()
        for owner, name in patch.targets
        if patch.needed and owner.startswith(("keras.src", "tensorflow.python"))
        for target in [
            getattr(resolve(owner), name) if patch.in_place else resolve(owner)
        ]
        if {"_api_export_path", "_tf_api_names"} & set(vars(target))
        if not str(vars(target).get("_tf_api_names")).startswith(("()", "[]", "('__"))
    ]
    assert private == []


def test_every_patch_gives_a_reason():
    assert [
        patch.name for patch in all_patches() if not patch.reason.endswith(".")
    ] == []


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("in_a_trace", [False, True])
def test_pinned_patch_stays_and_acts_on_tracing_threads(target, in_place, in_a_trace):
    installation = Installation()
    installation.install([row(while_tracing=True, in_place=in_place)])
    with installation.tracing() if in_a_trace else contextlib.nullcontext():
        installation.keep(lambda owner, attribute: True)
    kept = target.number, target.number.__code__
    assert target.number() == 1
    with installation.tracing(), ThreadPoolExecutor(1) as pool:
        assert (target.number, target.number.__code__) == kept
        assert (target.number(), pool.submit(target.number).result()) == (2, 1)
    assert (target.number, target.number.__code__) == kept
    assert target.number() == 1


def test_every_declared_patch_is_installed():
    """One is lost if its module is in no part, or its part does not import that."""
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not re.search(r"\._native\.|__main__", module.name):
            importlib.import_module(module.name)
    wanted = {(x, row.reason) for _, row in declared if row.needed for x in row.targets}
    assert wanted == {(x, r.reason) for r in installation.patches for x in r.targets}
