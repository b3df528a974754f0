import pytest

from headrace import InvalidOptionError
from headrace.options import EngineOptions


def test_a_parameter_outranks_a_variable_which_outranks_the_default(monkeypatch):
    monkeypatch.delenv("HEADRACE_DEVICE")
    monkeypatch.setenv("HEADRACE_MAX_NUM_SEQS", "3")
    monkeypatch.setenv("HEADRACE_MAX_MODEL_LEN", "100")
    monkeypatch.setenv("HEADRACE_ENABLE_PREFIX_CACHING", "False")
    options = EngineOptions.from_parameters({"max_model_len": "200", "max_num_seqs": ""})
    assert options == EngineOptions(max_model_len=200, max_num_seqs=3, enable_prefix_caching=False)


def test_options_survive_the_trip_through_parameters():
    options = EngineOptions(
        model="a b", gpu_memory_utilization=0.5, enable_prefix_caching=False, stream_delay_ms=0
    )
    assert EngineOptions.from_parameters(options.to_parameters()) == options


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"max_num_seq": 1}, "no option 'max_num_seq'; did you mean max_num_seqs"),
        ({"max_num_seqs": 0}, "max_num_seqs is 0; it must be a whole number from 1"),
        ({"kv_cache_tokens": 1.5}, "kv_cache_tokens is 1.5"),
        ({"enable_prefix_caching": "no"}, "true or false"),
        ({"gpu_memory_utilization": 90}, "is 90; it must be a number above 0 and at most 1"),
        ({"cpu_isa": "neon"}, "one of auto, amx, avx512_winograd, avx512_vnni, avx512, avx_vnni"),
    ],
)
def test_a_bad_option_is_named(given, problem):
    with pytest.raises(InvalidOptionError, match=problem):
        EngineOptions.resolve(given)


def test_a_bad_variable_is_named_as_the_variable(monkeypatch):
    monkeypatch.setenv("HEADRACE_NUM_THREADS", "many")
    with pytest.raises(InvalidOptionError, match="HEADRACE_NUM_THREADS is 'many'"):
        EngineOptions.resolve({})
