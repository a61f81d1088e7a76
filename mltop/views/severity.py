"""The role in which a finding, or a GPU's or a link's trouble, is drawn."""

ROLES = ("fault", "warning", "dim")  # the most serious first
_BY_SEVERITY = {"critical": "fault", "warning": "warning"}


def severity_role(severity: str) -> str:
    return _BY_SEVERITY.get(severity, "dim")
