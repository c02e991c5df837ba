from eager_text import eagerly  # noqa: F401
