"""The source of `workaround.py`. hangbisect only reads it as text: codegen/ copies the definitions that are in use.

So these modules and those of ops/under_test/ share one namespace, and torch is named only inside functions. A
`method` is a function that works around a failure by computing an op's result in another way. `args` is always the
arguments of one call of an aten op, by their names in its schema.
"""
