"""Values in a rules file that are one name, or a list of names."""


def listed(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names
