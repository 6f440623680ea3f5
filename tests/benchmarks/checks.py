"""A benchmark may be slow, but not wrong."""


class WrongValue(Exception):
    pass


def expect(what, found, expected):
    if found != expected:
        raise WrongValue(f"{what}: expected {expected!r:.200}, found {found!r:.200}")
