"""Fails when JAX moves what `_frontends/jax/private*.py` rely on. The other tests here show that it still works."""

import contextlib
import inspect
import sys

import jax
import jax.numpy as jnp
import pytest

import tensorsan as ts
from tensorsan._frontends.jax import ops, private, private_jit, private_trace
from tensorsan._frontends.jax.program import rewriting
from tensorsan._trace.ops import listed_names


def test_what_is_patched_is_there():
    assert isinstance(private.array.ArrayImpl._value, property)
    assert jax.lax.convert_element_type_p in private.partial_eval.const_fold_rules
    assert private.ad.custom_lin_p in {*private.ad.primitive_transposes, *private.ad.fancy_transposes}
    assert callable(private.lax._convert_element_type)
    assert jax.extend.core.get_opaque_trace_state()._trace_ref is private.core.eval_trace._weakref


def registries():
    """Every table of rules by primitive in JAX's modules."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    return {
        (module.__name__, name): dict(table)
        for module in modules
        for name, table in list(vars(module).items())
        if type(table) is dict and isinstance(next(iter(table), None), jax.extend.core.Primitive)
    }


@pytest.mark.parametrize("raises", [False, True])
def test_locate_leaves_jax_s_rules_as_it_found_them_and_keeps_those_registered_meanwhile(raises):
    tables = private.ad.primitive_transposes, private.ad.fancy_transposes, private.partial_eval.const_fold_rules
    late = jax.extend.core.Primitive("registered_on_first_use")
    root = jax.custom_vjp(jnp.sqrt)
    root.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, gradient: (gradient / (2 * jnp.sqrt(x)),))

    def gradient(x):
        return jax.grad(lambda x: jax.jit(lambda y: (root(y) + jnp.sqrt(y)).sum())(x))(x)

    def program(x):
        for table in tables:
            table[late] = program
        gradient(x)
        if raises:
            raise KeyError

    before = registries()
    with pytest.raises(KeyError) if raises else contextlib.nullcontext():
        ts.locate(program, (jnp.ones(2),))
    assert [table.pop(late, None) for table in tables] == [program] * 3
    after = registries()
    assert ("jax._src.interpreters.partial_eval", "const_fold_rules") in before
    assert {name: {key: after[name].get(key) for key in rules} for name, rules in before.items()} == before
    assert gradient(jnp.ones(2)).tolist() == [1, 1]


def test_every_way_into_plain_evaluation_is_intercepted():
    ways = {name for name in vars(private.core.EvalTrace) if name.startswith("process_")}
    assert ways <= vars(private_trace.Interceptor).keys()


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


def test_a_jitted_function_has_a_twin_that_donates_nothing():
    step = jax.jit(lambda x, n: x * n, donate_argnums=0, static_argnames="n")
    twin, x = private.without_donation(step), jnp.ones(2)
    assert twin(x, n=2).tolist() == [2, 2] and not x.is_deleted()
    assert twin.trace(x, n=2).jaxpr is step.trace(x, n=2).jaxpr
    assert private.without_donation(twin) is twin


def test_xla_knows_the_option_that_turns_cuda_graphs_off(monkeypatch):
    params = jax.make_jaxpr(jax.jit(lambda x: x + 1, donate_argnums=0))(x := jnp.ones(1)).eqns[0].params
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        params, _ = rewriting.rewritten(params)
    assert params["compiler_options_kvs"]
    assert private.evaluate(jax.extend.core.primitives.jit_p, [x], params)[0].tolist() == [2]


def test_a_watched_function_stays_in_cpp_and_tells_its_jaxpr():
    def no_python(*_):
        pytest.fail("the call went through `bind`")

    ran, x = [], jnp.ones(2)
    interceptor = private_trace.Interceptor(no_python, no_python)
    interceptor.jit_watcher = private_jit.JitWatcher(
        rewriting.rewritten, lambda params, _, *rest: ran.append((params["jaxpr"], *rest))
    )
    with private_trace.following(interceptor, no_python, lambda convert, *args, **kwargs: convert(*args, **kwargs)):
        double = jax.jit(lambda batch: {"y": batch["x"] * 2}, donate_argnums=0)
        results = [double({"x": x}) for _ in range(2)]
        assert double._cache_size() > 0
    for (jaxpr, (arg,), (result,)), returned in zip(ran, results, strict=True):
        assert (arg is x, result is returned["y"], private.argument_names(jaxpr)) == (True, True, ("batch['x']",))
    assert not x.is_deleted() and not private_trace.is_intercepted()
    assert set(private.CompileRequest._fields) < set(inspect.signature(getattr(*private.COMPILE)).parameters)
