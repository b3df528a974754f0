from tests.support.templates import every_template


def pytest_generate_tests(metafunc):
    if "template" in metafunc.fixturenames:
        templates = every_template(metafunc.config.getoption("chat_templates"))
        metafunc.parametrize("template", templates.values(), ids=templates, scope="module")
