"""Fails when JAX moves what `_jax/private.py` relies on. The other tests here show that it still works."""

import inspect

import jax
import jax.numpy as jnp

from tensorsan._jax import ops, private
from tensorsan._origin.ops import listed_names


def test_what_is_patched_is_there():
    assert isinstance(private.array.ArrayImpl._value, property)
    assert jax.lax.convert_element_type_p in private.partial_eval.const_fold_rules
    assert private.ad.custom_lin_p in {*private.ad.primitive_transposes, *private.ad.fancy_transposes}
    assert callable(private.lax._convert_element_type)
    assert jax.extend.core.get_opaque_trace_state()._trace_ref is private.core.eval_trace._weakref


def test_every_way_into_plain_evaluation_is_intercepted():
    ways = {name for name in vars(private.core.EvalTrace) if name.startswith("process_")}
    assert ways <= vars(private.Interceptor).keys()


def test_an_equation_tells_its_source_and_a_scan_its_layout():
    def program(x):
        with jax.named_scope("layer"):
            return jax.lax.scan(lambda carry, _: ((carry[0] * x, carry[1] * x), None), (x, x), length=2)[0][0]

    (scan,) = (e for e in jax.make_jaxpr(jax.vmap(program))(jnp.ones(2)).eqns if e.primitive.name == "scan")
    assert private.scan_layout(scan.params) == (1, 2)
    assert private.scopes_of(source := private.source_of(scan)) == ("layer",)
    assert private.transformations_of(source) == {"vmap"}
    with private.settings_of(scan):
        assert private.key_of(source) in {private.key_of(source)}
    assert program.__code__ in (code for code, _ in private.stack_of(source))


def test_the_library_s_functions_are_where_they_are_looked_for():
    for function in (jnp.mean, jax.nn.softmax, jax.nn.logsumexp, jax.random.normal):
        assert inspect.unwrap(function).__code__.co_filename.startswith(private.LIBRARY)


def test_primitives_are_likened_to_ops_that_the_blame_knows():
    assert ops._LIKE.keys() <= listed_names()
