"""Compiling is limited, is cached for each tenant, and holds up nobody else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lora_cache import InvalidArgumentError, OutputFormat, Sampling
from lora_cache.grammars import compiler
from lora_cache.grammars.permission import NotCompiledError, without_compiling
from tests.support.parity import small_engine
from tests.support.serving import exactly

# Compiled in the server's own process, the first would overflow its stack and the second would run for many seconds.
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {}}}
OVERLAPPING = {"allOf": [{"type": "string", "pattern": f"a.{{{n}}}b"} for n in range(40)]}


def held(**wanted):
    return Sampling(output_format=OutputFormat(**wanted))


@pytest.mark.parametrize(("schema", "cause"), [(CHAIN, "nested too deeply"), (OVERLAPPING, "more than 0.4 s")])
def test_a_schema_past_the_limits_is_refused_and_the_server_goes_on(client, schema, cause):
    with pytest.raises(InvalidArgumentError, match=f"json_schema cannot be enforced: .*{cause}"):
        client.generate("Hi", sampling=held(json_schema=schema))
    assert client.generate("Hi", sampling=held(choice=[cause])).text == cause


def test_plain_requests_and_cached_grammars_do_not_wait_for_a_compile(client, monkeypatch):
    client.generate("Hi", sampling=(known := held(choice=["known"])))
    started, may_go_on, ask = threading.Event(), threading.Event(), compiler._trials.ask

    def slowly(request):
        started.set()
        assert may_go_on.wait(60)
        return ask(request)

    monkeypatch.setattr(compiler._trials, "ask", slowly)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(client.generate, "Hi", sampling=held(choice=["new"]))
        assert started.wait(60)
        assert client.generate("Hi", sampling=known, timeout=30).text == "known"
        assert len(client.generate("Hi", sampling=exactly(3), timeout=30).token_ids) == 3
        may_go_on.set()
        assert waiting.result().text == "new"


def test_tenants_share_no_compiled_grammar(long_model, tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text(f'[tenants.acme]\nkeys = ["{"a" * 32}"]\n')
    with small_engine(long_model, tenants=tenants) as engine:
        engine.generate("Hi", sampling=(sampling := held(choice=["a"])))
        assert without_compiling(lambda: engine.generate("Hi", sampling=sampling)).text == "a"
        with pytest.raises(NotCompiledError):
            without_compiling(lambda: engine.as_tenant("acme").generate("Hi", sampling=sampling))
