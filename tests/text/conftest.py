import re

from tests.support.templates import every_template

_THINKS = re.compile(r"</?think>|<\|muse>|<\|channel")


def pytest_generate_tests(metafunc):
    templates = every_template(metafunc.config.getoption("chat_templates"))
    thinking = {name: text for name, text in templates.items() if _THINKS.search(text)}
    for name, some in (("template", templates), ("thinking_template", thinking)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, some.values(), ids=some, scope="module")
