"""The source of `workaround.py`. We only read it as text: codegen/ copies the definitions that are in use.

So these modules and those of ops/under_test/ have one namespace, and torch is named only inside functions.
`args` is always the arguments of one call of an aten op, by their names in its schema.
"""
