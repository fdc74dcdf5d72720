"""What to tell someone who lacks one of the package's extras."""


def missing_extra(feature: str, extra: str) -> str:
    """The advice names a source, because a bare `eragate[...]` would be looked up on PyPI."""
    return (
        f"{feature} needs the extra `{extra}`. Give pip, pipx or uv the place that eragate came from, "
        f"as 'eragate[{extra}] @ git+URL' or './WHEEL_OR_FOLDER[{extra}]'"
    )


def needs_adapter(what: str) -> str:
    return f"{what} needs the legacy adapter, and this copy of eragate has none"
