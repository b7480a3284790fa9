"""From a model's config.json to the arguments of RotaryEmbedding.

`config` is the way in. It finds the language model (`sources`) and its type (`families`,
`variants` and `towers`), picks the layers that were asked for (`layers`, `schedules`), reads their
keys (`rotation`), and warns of the keys that it could not apply (`unapplied`).
"""
