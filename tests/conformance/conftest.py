import keras
import pytest


@pytest.fixture(scope="package", autouse=True)
def _compile_quickly():
    """JAX compiles each op for one tiny call, so optimising it is wasted time."""
    if keras.config.backend() != "jax":
        yield
        return
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
