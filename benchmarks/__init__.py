import zlib  # noqa: F401  Loaded after Paddle 2.6, it binds to a copy and crashes.
