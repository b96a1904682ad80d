def unavailable() -> str | None:
    return "not built"
