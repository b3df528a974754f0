"""Patterns for JSON Schema's formats, where a string is not in JSON and llguidance's do not apply.

Whatever matches one is of that format. Any format that is not here binds nothing.
"""

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_CLOCK = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IN_URI = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_HEX = "[0-9a-fA-F]{1,4}"


def _groups(most: int) -> str:
    return f"({_HEX}(:{_HEX}){{0,{most - 1}}})?" if most else ""


_SHORTENED_IPV6 = "|".join(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8))
PATTERNS = {
    name: f"^({regex})$"
    for name, regex in {
        "date": _DATE,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": f"P({_DAYS}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
        "email": rf"[\w+-]+(\.[\w+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,}}",
        "hostname": rf"{_LABEL}(\.{_LABEL})*",
        "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
        "ipv6": f"{_HEX}(:{_HEX}){{7}}|{_SHORTENED_IPV6}",
        "time": _TIME,
        "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
        "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    }.items()
}
