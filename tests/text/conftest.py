import re

from tests.support.templates import every_template

_THINKS = re.compile(r"</?think>|<\|muse>|<\|channel")


def pytest_generate_tests(metafunc):
    templates = every_template(metafunc.config.getoption("chat_templates"))
    thinking = {name: text for name, text in templates.items() if _THINKS.search(text)}
    channels = {name: text for name, text in templates.items() if "<|channel|>" in text}
    kinds = {"template": templates, "thinking_template": thinking, "channel_template": channels}
    for name, some in kinds.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, some.values(), ids=some, scope="module")
