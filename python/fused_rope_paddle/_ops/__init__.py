"""Python's side of each op in custom_ops/ops/, and the dispatcher that all calls go through."""
