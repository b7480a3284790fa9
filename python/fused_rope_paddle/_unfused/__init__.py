"""The ops once more, made of Paddle's own.

`switch` turns them on. `formulas` has one function for each kernel, `angles` makes their cos and
sin, and `ops` hands them each op's inputs and attributes.
"""
